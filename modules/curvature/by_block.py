"""Where in the model the curvature lies."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from modules.backbone.blocks import find_layer_list
from modules.curvature.space import Space

Blocks = dict[str, list[int]]  # by a block's name, the places of its weights among the measured ones
OUTSIDE = "outside_blocks"


def group_by_block(module: nn.Module, weights: Iterable[Tensor]) -> Blocks:
    """Sort weights into `block_<n>`, and those such as embeddings into `outside_blocks`. With no blocks, sort none."""
    numbers = {weight: number for number, block in enumerate(find_layer_list(module)) for weight in block.parameters()}
    blocks: Blocks = {}
    for place, weight in enumerate(weights if numbers else ()):
        blocks.setdefault(f"block_{numbers[weight]}" if weight in numbers else OUTSIDE, []).append(place)
    return blocks


def sum_by_block(blocks: Blocks, name: str, terms: Tensor) -> dict[str, float]:
    """Add up a term for each weight into the metrics `<block>/<name>`."""
    return {f"{block}/{name}": float(terms[places].sum()) for block, places in blocks.items()}


def block_mask(space: Space, places: list[int]) -> Tensor:
    """Return the vector that is 1 in these weights and 0 in the others."""
    mask = torch.zeros(space.own_size, dtype=space.dtype)
    parts = space.split(mask)
    for place in places:
        parts[place].fill_(1)
    return mask
