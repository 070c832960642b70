"""Changing what a module computes, inside its hooks: taps and ZeRO-3 still see one ordinary call."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

FEW_TOKENS = 16


@contextmanager
def replaced_forwards(modules: Sequence[nn.Module], around: Callable[..., Any]) -> Iterator[None]:
    """Meanwhile each module runs `around(forward, *args, **kwargs)`."""
    own = [vars(module).get("forward") for module in modules]
    for module in modules:
        module.forward = partial(around, module.forward)
    try:
        yield
    finally:
        for module, forward in zip(modules, own, strict=True):
            del module.forward
            if forward:
                module.forward = forward


def thin_products(layers: Sequence[nn.Linear]) -> AbstractContextManager[None]:
    """For a few tokens in float32 on a CPU, MKL computes W xᵀ up to five times as fast as x Wᵀ."""

    def transposed(forward: Any, x: Tensor) -> Tensor:
        layer = forward.__self__
        product = (layer.weight @ x.flatten(0, -2).T).T.contiguous().unflatten(0, x.shape[:-1])
        return product if layer.bias is None else product + layer.bias

    plain = [each for each in layers if "forward" not in vars(each)]  # or accelerate moves its weight there
    slow = [each for each in plain if each.weight.is_cpu and each.weight.dtype == torch.float32]
    return replaced_forwards([] if torch.is_autocast_enabled("cpu") else slow, transposed)
