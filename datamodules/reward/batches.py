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
    rows: Rows
    ends: Tensor  # [examples, texts in each]


def encode_to_score(encoder: Encoder, examples: Sequence[Example]) -> Iterator[np.ndarray]:
    return (up_to_reading(each.ids, encoder.chat.pad_id) for each in encoder.encode(examples))


def up_to_reading(ids: np.ndarray, pad_id: int | None) -> np.ndarray:
    """As far as a Hugging Face classifier would read it: its last token that is not padding."""
    return ids[: np.flatnonzero(ids != pad_id).max(initial=0) + 1]


def pack_to_score(packer: Packer, batch: Sequence[Sequence[np.ndarray]]) -> ScoreBatch:
    rows, slots = packer.pack([ids.tolist() for texts in batch for ids in texts])
    return ScoreBatch(rows, torch.tensor([path[-1] for path in slots]).view(len(batch), -1))
