"""Blocks that run through `torch.compile`, which fuses the many small kernels between their matrix products."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import nn

from modules.backbone.forwards import replaced_forwards
from modules.backbone.kernels.switch import fast_paths_enabled


def compiled_blocks(blocks: Sequence[nn.Module]) -> AbstractContextManager[None]:
    """Compile each block's `forward` inside the context. Blocks of one kind share their graph.

    Taps are hooks around `forward`, and so stay outside it. A compiled graph would miss one that is added later.
    """
    return replaced_forwards(blocks, _compiled_call()) if fast_paths_enabled() else nullcontext()


@cache
def _compiled_call() -> Callable[..., Any]:
    def call(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return forward(*args, **kwargs)

    return torch.compile(call)
