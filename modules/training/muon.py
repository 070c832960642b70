"""Muon for whole weight matrices on a CPU."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class FloatMuon(torch.optim.Muon):
    """Orthogonalises in float32, and all matrices of one shape at once.

    Torch's own works in bf16, which most CPUs emulate. An adapter's thin matrices cost little even so, but those of a
    small whole model would take a third of each step.
    """

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None:
                    by_shape[weight.shape].append(weight)
            for shape, weights in by_shape.items():
                steps = torch.stack([self._look_ahead(weight, group["momentum"]) for weight in weights])
                size = group["lr"] * 0.2 * max(shape) ** 0.5  # AdamW's typical step
                for weight, step in zip(weights, _orthogonalise(steps, group), strict=True):
                    weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(step, alpha=size)
        return loss

    def _look_ahead(self, weight: Any, momentum: float) -> Tensor:
        average = self.state[weight].setdefault("momentum_buffer", torch.zeros_like(weight))
        return weight.grad.lerp(average.lerp_(weight.grad, 1 - momentum), momentum)


def _orthogonalise(matrices: Tensor, group: dict[str, Any]) -> Tensor:
    """Orthogonalise matrices by Newton-Schulz.

    X ← aX + (bG + cG²)X, with G = XXᵀ, drives each singular value towards 1.
    """
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalise(matrices.mT, group).mT
    a, b, c = group["ns_coefficients"]
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=group["eps"])
    for _ in range(group["ns_steps"]):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
