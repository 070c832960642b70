"""Faster float32 linear layers for generation, on a CPU."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from modules.backbone.forwards import replaced_forwards
from modules.backbone.kernels.products import linear, mkl_is_slow
from modules.backbone.kernels.switch import fast_paths_enabled

MAX_TOKENS = 16
MAX_TOKENS_BESIDE_ONEDNN = 4


def thin_products(layers: Sequence[nn.Linear], token_count: int) -> AbstractContextManager[None]:
    """Make the layers compute x Wᵀ in the fastest way for so many tokens, inside the context.

    For a few tokens MKL computes W xᵀ up to five times as fast. For more, oneDNN may be faster than MKL.
    """
    if torch.is_autocast_enabled("cpu") or not fast_paths_enabled():
        return nullcontext()
    is_thin = token_count <= (MAX_TOKENS_BESIDE_ONEDNN if mkl_is_slow() else MAX_TOKENS)
    if not (is_thin or mkl_is_slow()):
        return nullcontext()
    suited = [layer for layer in layers if _is_float32_on_cpu(layer)]
    return replaced_forwards(suited, _transposed_product if is_thin else _onednn_product)


def _is_float32_on_cpu(layer: nn.Linear) -> bool:
    if "forward" in vars(layer):  # a device map's, which moves the weight into place and so must run
        return False
    return layer.weight.is_cpu and layer.weight.dtype == torch.float32


def _onednn_product(forward: Any, inputs: Tensor) -> Tensor:
    return linear(inputs, forward.__self__.weight, forward.__self__.bias)


def _transposed_product(forward: Any, inputs: Tensor) -> Tensor:
    layer = forward.__self__
    product = (layer.weight @ inputs.flatten(0, -2).T).T.contiguous().unflatten(0, inputs.shape[:-1])
    return product if layer.bias is None else product + layer.bias
