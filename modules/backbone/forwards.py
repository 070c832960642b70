"""Changing what a module computes for a while. Its hooks, and so taps and ZeRO-3, still see one ordinary call."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn


@contextmanager
def replaced_forwards(modules: Sequence[nn.Module], wrapper: Callable[..., Any]) -> Iterator[None]:
    """Make each module run `wrapper(forward, *args, **kwargs)` in place of its `forward`, inside the context."""
    instance_forwards = [vars(module).get("forward") for module in modules]  # such as a device map's
    for module in modules:
        module.forward = partial(wrapper, module.forward)
    try:
        yield
    finally:
        for module, forward in zip(modules, instance_forwards, strict=True):
            del module.forward
            if forward:
                module.forward = forward
