"""Logits in single precision from an output layer that multiplies in half.

Pythia's logits lie near 1,000, where bf16 goes in steps of 8. A product adds its bias before it rounds, so each slot's
typical logit is taken off there, and put back afterwards.
"""

from types import MethodType

import torch
from torch import Tensor, nn

SAMPLED_ROWS = 64


class WideHead(nn.Linear):
    def forward(self, states: Tensor) -> Tensor:
        if not is_narrow(states):
            return super().forward(states)
        flat = states.flatten(0, -2)
        logits = wide_product(flat, self.weight, typical_logits(flat, self.weight)).unflatten(0, states.shape[:-1])
        return logits if self.bias is None else logits + self.bias


def widen_head(head: nn.Module | None) -> None:
    """Make a plain output layer a `WideHead`, in place."""
    if type(head) is not nn.Linear:
        return
    head.__class__ = WideHead
    if "_old_forward" in vars(head):  # a device map's hook calls the method that it found when the model was loaded
        vars(head)["_old_forward"] = MethodType(WideHead.forward, head)


def is_narrow(states: Tensor) -> bool:
    """Whether a product with them has half precision."""
    return states.dtype.itemsize == 2 or torch.is_autocast_enabled(states.device.type)


def typical_logits(states: Tensor, weight: Tensor) -> Tensor:
    """[slots, 1], from [slots, hidden]."""
    return (states.detach() @ weight.detach()[:: max(1, len(weight) // SAMPLED_ROWS)].T).mean(1, keepdim=True)


def wide_product(states: Tensor, rows: Tensor, typical: Tensor) -> Tensor:
    """[slots, rows], in at least single precision."""
    if typical.dtype.itemsize > 2:
        return states @ rows.T
    return torch.addmm(-typical, states, rows.T).float().add_(typical)
