"""Derivatives of any order by a weight of which each rank holds a slice.

All ranks run the same batch, so they have the same gradient of the whole weight, and each keeps its slice of that.
Gathering and slicing are then each other's derivative.
"""

from typing import Any

import torch
from torch import Tensor, nn

from modules.curvature.lazy import LazyWeight
from modules.ranks import gather_slices, own_slice, raise_others_failure


class Gather(torch.autograd.Function):
    """From this rank's slice to the whole weight, which is lazy."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, shape: torch.Size) -> Tensor:
        def fetch() -> Tensor:
            raise_others_failure()
            return gather_slices(part.detach(), shape)

        return LazyWeight.of(fetch, shape, part.dtype, part.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Slice.apply(gradient), None


class _Slice(torch.autograd.Function):
    """From a whole tensor to this rank's slice."""

    @staticmethod
    def forward(ctx: Any, whole: Tensor) -> Tensor:
        ctx.shape = whole.shape
        return own_slice(whole).clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return Gather.apply(gradient, ctx.shape)


class _Linear(torch.autograd.Function):
    """Computes x Wᵀ from a slice of W.

    Each pass gathers W anew, so that each term of its gradient is sliced as soon as it is made. Through one shared
    `Gather`, a product with the Hessian would hold every layer's whole gradient, waiting for its second term.
    """

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, part: Tensor, shape: torch.Size) -> Tensor:
        ctx.shape = shape
        ctx.save_for_backward(inputs, part)
        return nn.functional.linear(inputs, Gather.apply(part, shape))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, None]:
        inputs, part = ctx.saved_tensors
        rows = grad_output.reshape(-1, ctx.shape[0])
        grad_inputs = rows @ Gather.apply(part, ctx.shape).to(rows.dtype)
        grad_weight = rows.T @ inputs.reshape(-1, ctx.shape[1]).to(rows.dtype)
        return grad_inputs.view_as(inputs), _Slice.apply(grad_weight), None


def sharded_linear(layer: nn.Linear, part: Tensor, inputs: Tensor) -> Tensor:
    """Run a linear layer whose weight is `part` and the other ranks' slices."""
    output = _Linear.apply(inputs, part, layer.weight.shape)
    return output if layer.bias is None else output + layer.bias
