"""Encoded examples as rows for the backbone."""

from dataclasses import dataclass

import torch
from torch import Tensor

from datamodules.batching import Packer, Rows, Targets, find_targets
from datamodules.text.encoding import Encoded


@dataclass
class TextBatch:
    rows: Rows
    targets: Targets


@dataclass
class PromptBatch:
    rows: Rows
    tips: Tensor  # [prompts]: the slot of each last token
    limits: list[int]  # how many tokens each reply may have


def pack_texts(packer: Packer, batch: list[Encoded]) -> TextBatch:
    sequences = [each.ids.tolist() for each in batch]
    distinct = list(dict.fromkeys(tuple(ids[:-1]) for ids in sequences))  # options of one token share a flat row too
    rows, paths = packer.pack(distinct)
    found = dict(zip(distinct, paths, strict=True))
    slots = [found[tuple(ids[:-1])] for ids in sequences]
    return TextBatch(rows, find_targets(sequences, [each.trained for each in batch], slots))


def pack_prompts(packer: Packer, batch: list[tuple[list[int], int]]) -> PromptBatch:
    """Each prompt comes with its limit."""
    rows, slots = packer.pack([ids for ids, _ in batch], to_continue=True)
    return PromptBatch(rows, torch.tensor([path[-1] for path in slots]), [limit for _, limit in batch])
