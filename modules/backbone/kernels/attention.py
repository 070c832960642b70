"""Attention that skips what a prefix tree's mask hides.

A token sees only its ancestors, a small part of a long row, yet SDPA computes every pair and masks afterwards. On a
CPU each tile of queries here attends to just the keys that one of them can see. A GPU can use FlexAttention for that.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from datamodules import InputError
from modules.backbone.kernels.flex import attend_by_blocks, suits_flex
from modules.backbone.masks import BLOCK_SPARSE, TILED_SDPA, TREE_ARCHITECTURES

TILE = 64

_tiles_by_mask = WeakIdKeyDictionary()  # every layer gets the same mask


def exclude_cudnn_attention() -> None:
    """Leave SDPA its flash, memory-efficient and math backends, for the whole process.

    On an H100 or later it would prefer cuDNN's, which has been reported to give NaN gradients under a mask and corrupt
    decoding. A context would not do: a checkpointed block is recomputed after its caller's contexts have ended.
    """
    torch.backends.cuda.enable_cudnn_sdp(False)


def use_flex_attention(model: PreTrainedModel) -> None:
    """Run the rows that suit FlexAttention on it, in a model that has tiled attention."""
    if model.config._attn_implementation != TILED_SDPA:
        raise InputError(
            f"A {model.config.model_type} model cannot run on FlexAttention here. Leave out --model.flex_attention."
        )
    model.set_attn_implementation(BLOCK_SPARSE)


def use_tiled_attention(model: PreTrainedModel) -> None:
    """Where it can stand in: not for Gemma-2, whose capped scores need plain attention."""
    if model.config.model_type in TREE_ARCHITECTURES and model.config._attn_implementation == "sdpa":
        model.set_attn_implementation(TILED_SDPA)


def tiled_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    """[rows, heads, width, dim] in, [rows, width, heads, dim] out, as Hugging Face's attention functions do."""
    mask = attention_mask
    tiled = mask is not None and mask.is_floating_point() and query.shape[2] > 2 * TILE
    if not query.is_cpu or (query.shape[2] < key.shape[2] and not tiled):
        return sdpa_attention_forward(module, query, key, value, mask, **kwargs)
    # The CPU kernel's backward pass is slower in bf16. A pass without one must round alike, or PPO's ratio is not 1.
    exact = torch.promote_types(query.dtype, torch.float32)
    inputs = query.to(exact), key.to(exact), value.to(exact)
    with torch.autocast("cpu", enabled=False):
        if tiled:
            return _in_tiles(inputs, mask, kwargs.get("scaling"), kwargs.get("dropout", 0.0)).to(query.dtype), None
        mask = mask.to(exact) if mask is not None and mask.is_floating_point() else mask
        return sdpa_attention_forward(module, *inputs, mask, **kwargs)[0].to(query.dtype), None


def block_sparse_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    """FlexAttention for a row that suits it, and `tiled_attention` for any other."""
    if attention_mask is not None and suits_flex(query, attention_mask, kwargs.get("dropout")):
        return attend_by_blocks(query, key, value, attention_mask, kwargs.get("scaling")), None
    return tiled_attention(module, query, key, value, attention_mask, **kwargs)


def _in_tiles(inputs: tuple[Tensor, ...], mask: Any, scale: float | None, dropout: float) -> Tensor:
    # Given a mask, Hugging Face's function would copy each key for all the heads that share it.
    attend = partial(nn.functional.scaled_dot_product_attention, dropout_p=dropout, scale=scale, enable_gqa=True)
    if mask not in _tiles_by_mask:
        dtype = inputs[0].dtype
        _tiles_by_mask[mask] = [[_visible_part(tile, dtype) for tile in row.split(TILE, 2)] for row in mask.split(1)]
    outputs = []
    for queries, keys, values, tiles in zip(*(each.split(1) for each in inputs), _tiles_by_mask[mask], strict=True):
        for tile, (seen, part) in zip(queries.split(TILE, 2), tiles, strict=True):
            visible = keys.index_select(2, seen), values.index_select(2, seen)
            outputs.append(attend(tile, *visible, part).transpose(1, 2))
    return torch.cat(outputs, dim=1)[0].unflatten(0, (len(mask), -1))


def _visible_part(mask: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    seen = (mask > torch.finfo(mask.dtype).min).flatten(0, 2).any(0).nonzero()[:, 0]
    return seen, mask.index_select(3, seen).to(dtype)


AttentionInterface.register(TILED_SDPA, tiled_attention)
AttentionMaskInterface.register(TILED_SDPA, sdpa_mask)
AttentionInterface.register(BLOCK_SPARSE, block_sparse_attention)
AttentionMaskInterface.register(BLOCK_SPARSE, sdpa_mask)
