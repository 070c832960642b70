"""Whole texts as rows, each with the slot at which its reward is read."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from datamodules.batching import Packer, Rows
from datamodules.text import Example
from datamodules.text.encoding import Encoder


@dataclass
class ScoreBatch:
    """Packed texts, and the slot of each one's last token, at which its reward is read."""

    rows: Rows
    ends: Tensor  # [examples, texts per example]


def encode_to_score(encoder: Encoder, examples: Sequence[Example]) -> Iterator[np.ndarray]:
    """Tokenise each example up to the token at which its reward is read."""
    return (strip_trailing_padding(encoded.ids, encoder.chat.pad_id) for encoded in encoder.encode(examples))


def strip_trailing_padding(ids: np.ndarray, pad_id: int | None) -> np.ndarray:
    """Cut the ids after the last one that is not padding, which is where a Hugging Face classifier reads them."""
    last = np.flatnonzero(ids != pad_id).max(initial=0)
    return ids[: last + 1]


def pack_to_score(packer: Packer, batch: Sequence[Sequence[np.ndarray]]) -> ScoreBatch:
    """Pack examples that have equally many texts, such as the two sides of a pair."""
    rows, slots = packer.pack([ids.tolist() for texts in batch for ids in texts])
    ends = torch.tensor([text_slots[-1] for text_slots in slots])
    return ScoreBatch(rows, ends.view(len(batch), -1))
