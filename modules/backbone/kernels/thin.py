"""Faster linear layers for the few tokens of a decoding step, on a CPU."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from modules.backbone.forwards import replaced_forwards
from modules.backbone.kernels.switch import fast_paths_enabled

MAX_TOKENS = 16


def thin_products(layers: Sequence[nn.Linear], token_count: int) -> AbstractContextManager[None]:
    """Make the layers compute W xᵀ in place of x Wᵀ inside the context, where that is faster.

    For a few tokens in float32 on a CPU, MKL computes it up to five times as fast.
    """
    if token_count > MAX_TOKENS or torch.is_autocast_enabled("cpu") or not fast_paths_enabled():
        return nullcontext()
    return replaced_forwards([layer for layer in layers if _gains_from_transposing(layer)], _transposed_product)


def _gains_from_transposing(layer: nn.Linear) -> bool:
    if "forward" in vars(layer):  # a device map's, which moves the weight into place and so must run
        return False
    return layer.weight.is_cpu and layer.weight.dtype == torch.float32


def _transposed_product(forward: Any, inputs: Tensor) -> Tensor:
    layer = forward.__self__
    product = (layer.weight @ inputs.flatten(0, -2).T).T.contiguous().unflatten(0, inputs.shape[:-1])
    return product if layer.bias is None else product + layer.bias
