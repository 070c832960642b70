"""How likely a frozen model finds texts."""

from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from datamodules.errors import InputError
from datamodules.text import Example
from datamodules.text.batches import pack_texts
from datamodules.text.encoding import Encoded, Encoder
from modules.backbone.subject import Steer, Subject


def encode_texts(subject: Subject, examples: Sequence[Example]) -> list[Encoded]:
    """Tokenise examples, and refuse one that is too long or has no token to read."""
    texts = list(Encoder(subject.chat).encode(examples))
    for example, text in zip(examples, texts, strict=True):
        subject.require_room(example.place, len(text.ids))
        if not len(text.trained):
            raise InputError(f"{example.place}: there is no token to read.")
    return texts


def mean_log_probs(subject: Subject, texts: Sequence[Encoded], steer: Steer | None = None) -> Tensor:
    """Return each text's mean of `token_log_probs`."""
    return torch.stack([log_probs.mean() for log_probs in token_log_probs(subject, texts, steer)])


@torch.no_grad()
def token_log_probs(subject: Subject, texts: Sequence[Encoded], steer: Steer | None = None) -> list[Tensor]:
    """Return the log-probabilities of each text's trained tokens. Any steering holds where they are predicted."""
    by_text: list[Tensor] = []
    for batch_texts in subject.in_batches(texts):
        batch = subject.place(pack_texts(subject.packer, list(batch_texts)))
        predicting = torch.zeros_like(batch.rows.input_ids)
        predicting.view(-1)[batch.targets.slots] = 1
        with steer(subject.backbone.taps, predicting) if steer else nullcontext():
            log_probs = subject.backbone.log_probs(batch.rows, batch.targets)
        by_text += log_probs.cpu().split([len(text.trained) for text in batch_texts])
    return by_text
