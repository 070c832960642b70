"""A KL term that holds a model to what it was, on exchanges that have nothing to do with its training data."""

import torch
from lightning.pytorch.utilities import move_data_to_device

from datamodules.batching import ChatFormat, Packer
from datamodules.text.batches import pack_texts
from datamodules.text.encoding import Encoder
from datamodules.traits import neutral_prompts
from modules.backbone.head import log_softmax
from modules.training.tuner import Tuner

ROWS_A_STEP = 4


class Anchor:
    """The built-in neutral exchanges, of which each step takes the next few, and the term's weight."""

    def __init__(self, chat: ChatFormat, weight: float) -> None:
        self.weight = weight
        texts = list(Encoder(chat).encode(neutral_prompts("train")))
        packer = Packer.for_model(chat.takes_trees)
        starts = range(0, len(texts), ROWS_A_STEP)
        self._batches = [pack_texts(packer, texts[start : start + ROWS_A_STEP]) for start in starts]

    def divergence(self, module: Tuner) -> torch.Tensor:
        """Return KL(reference ‖ model) over the whole vocabulary, as a mean over this step's reply tokens."""
        batch = move_data_to_device(self._batches[module.global_step % len(self._batches)], module.device)
        reference, as_reference = module.as_reference()
        with torch.no_grad(), as_reference:
            before = log_softmax(reference.logits(batch.rows, batch.targets.slots))
        now = log_softmax(module.backbone.logits(batch.rows, batch.targets.slots))
        return torch.nn.functional.kl_div(now, before, reduction="batchmean", log_target=True)
