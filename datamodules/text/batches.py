"""Encoded examples as rows for the backbone."""

from dataclasses import dataclass

import torch
from torch import Tensor

from datamodules.batching import Packer, Rows, Targets, find_targets
from datamodules.text.encoding import Encoded


@dataclass
class TextBatch:
    """Packed texts, and the tokens in them that are trained or scored."""

    rows: Rows
    targets: Targets


@dataclass
class PromptBatch:
    rows: Rows
    tips: Tensor  # [prompts]: the slot of each last token
    limits: list[int]  # how many tokens each reply may have


def pack_texts(packer: Packer, batch: list[Encoded]) -> TextBatch:
    """Pack tokenised texts into rows, with their trained tokens as the targets."""
    sequences = [row.ids.tolist() for row in batch]
    distinct = list(dict.fromkeys(tuple(ids[:-1]) for ids in sequences))  # options of one token share a flat row too
    rows, paths = packer.pack(distinct)
    slots_by_ids = dict(zip(distinct, paths, strict=True))
    slots = [slots_by_ids[tuple(ids[:-1])] for ids in sequences]
    return TextBatch(rows, find_targets(sequences, [row.trained for row in batch], slots))


def pack_prompts(packer: Packer, batch: list[tuple[list[int], int]]) -> PromptBatch:
    """Pack prompts for generation. Each comes with the most tokens that its reply may have."""
    rows, slots = packer.pack([ids for ids, _ in batch], to_continue=True)
    return PromptBatch(rows, torch.tensor([path[-1] for path in slots]), [limit for _, limit in batch])
