"""Changing what a module computes, inside its hooks: taps and ZeRO-3 still see one ordinary call."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn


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
