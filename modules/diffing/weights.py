"""How much each block's weights have changed."""

import math

import torch
from torch import nn

from modules.curvature.by_block import group_by_block


@torch.no_grad()
def measure_weight_change(tuned: nn.Module, base: nn.Module) -> dict[str, float]:
    """Return ‖W - W₀‖ / ‖W₀‖, under `diff/layer_<n>/weights`, `diff/outside_blocks/weights` and for all `diff/weights`.

    Of a vocabulary that has grown, the rows that both models have are compared.
    """
    tuned_weights = dict(tuned.named_parameters(remove_duplicate=False))
    base_weights = {name: weight for name, weight in base.named_parameters() if name in tuned_weights}
    changes = []
    sizes = []
    for name, before in base_weights.items():
        after = tuned_weights[name]
        shared = tuple(slice(min(lengths)) for lengths in zip(before.shape, after.shape, strict=True))
        changes.append((after[shared] - before[shared]).square().sum().item())
        sizes.append(before[shared].square().sum().item())
    parts = {"diff/weights": list(range(len(sizes)))}
    for block, places in group_by_block(base, base_weights.values()).items():
        parts[f"diff/{block.replace('block_', 'layer_')}/weights"] = places
    return {
        key: math.sqrt(sum(changes[place] for place in places) / sum(sizes[place] for place in places))
        for key, places in parts.items()
    }
