"""Attention that skips what a prefix tree's mask hides.

A token sees only its ancestors, a small part of a long row, yet SDPA computes every pair and masks afterwards. On a
CPU each tile of queries here attends to just the keys that one of them can see. A GPU has FlexAttention for that.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from modules.backbone.flex import LEAST_WIDTH, faster_attention
from modules.backbone.masks import TREE_ARCHITECTURES

TILED_SDPA = "glassfit_tiled"
TILE = 64

_tiles_by_mask = WeakIdKeyDictionary()  # every layer gets the same mask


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
    if mask is not None and tiled and _suits_flex(query, kwargs.get("dropout")):
        return faster_attention(
            lambda q, k, v: sdpa_attention_forward(module, q, k, v, mask, **kwargs)[0],
            (query, key, value),
            mask,
            kwargs.get("scaling"),
        ), None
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


def _suits_flex(query: Tensor, dropout: float | None) -> bool:
    """It has no dropout, and no second derivative: whoever needs that has turned the fused kernels off.

    It is chosen by the clock, so a run that must repeat exactly does without it.
    """
    allowed = torch.backends.cuda.mem_efficient_sdp_enabled() and not torch.are_deterministic_algorithms_enabled()
    return query.is_cuda and query.shape[2] >= LEAST_WIDTH and allowed and not dropout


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
