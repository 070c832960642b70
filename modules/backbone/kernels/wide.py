"""Float32 logits from an output layer that multiplies in half precision.

Pythia's logits lie near 1,000, where bf16 goes in steps of 8. A matrix product adds its bias before it rounds, so each
slot's typical logit is subtracted there, and added back in float32.
"""

from types import MethodType

import torch
from torch import Tensor, nn

from modules.backbone.kernels.products import linear

SAMPLED_ROWS = 64  # of the vocabulary, for the typical logit


class WideHead(nn.Linear):
    """An output layer that returns float32 logits at the cost of a half-precision product."""

    def forward(self, states: Tensor) -> Tensor:
        if not multiplies_in_half(states):
            return super().forward(states)
        flat_states = states.flatten(0, -2)
        logits = wide_product(flat_states, self.weight, typical_logits(flat_states, self.weight))
        logits = logits.unflatten(0, states.shape[:-1])
        return logits if self.bias is None else logits + self.bias


def use_wide_head(head: nn.Linear) -> None:
    """Change the class of a plain output layer to `WideHead`, in place."""
    head.__class__ = WideHead
    if "_old_forward" in vars(head):  # a device map's hook calls the method that it found when the model was loaded
        vars(head)["_old_forward"] = MethodType(WideHead.forward, head)


def multiplies_in_half(states: Tensor) -> bool:
    """Return whether a product with these states has half precision, by their dtype or by autocast."""
    return states.dtype.itemsize == 2 or torch.is_autocast_enabled(states.device.type)


def typical_logits(states: Tensor, weight: Tensor) -> Tensor:
    """Return each slot's mean logit over a sample of the vocabulary, [slots, 1], from `states`, [slots, hidden]."""
    stride = max(1, len(weight) // SAMPLED_ROWS)
    return (states.detach() @ weight.detach()[::stride].T).mean(1, keepdim=True)


def wide_product(states: Tensor, rows: Tensor, typical: Tensor) -> Tensor:
    """Return `states @ rows.T`, [slots, rows], in at least float32. `typical` comes from `typical_logits`."""
    if typical.dtype.itemsize > 2:
        return linear(states, rows)
    return torch.addmm(-typical, states, rows.T).float().add_(typical)
