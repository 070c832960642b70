"""Attention that skips what a prefix tree's mask hides.

A token sees only its ancestors, a small part of a long row, yet SDPA computes every pair and masks afterwards. On a
CPU each tile of queries here attends to just the keys that one of them can see. A GPU can use FlexAttention for that.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from datamodules.errors import InputError, setting
from modules.backbone.kernels.flex import attend_by_blocks, suits_flex
from modules.backbone.kernels.switch import fast_paths_enabled
from modules.backbone.masks import BLOCK_SPARSE, TILED_SDPA, TREE_ARCHITECTURES

TILE_SIZE = 64  # in queries

_tiles_by_mask = WeakIdKeyDictionary()  # a cache, since every layer gets the same mask


class _Tile(NamedTuple):
    """The keys that any query of a tile can see, and the tile's mask over just those."""

    visible_keys: Tensor
    mask: Tensor


def use_tiled_attention(model: PreTrainedModel) -> None:
    """Switch a model that takes prefix trees from SDPA to `tiled_attention`, unless fast paths are off.

    A model that is not on SDPA stays as it is: Gemma-2's capped scores need eager attention.
    """
    config = model.config
    if fast_paths_enabled() and config.model_type in TREE_ARCHITECTURES and config._attn_implementation == "sdpa":
        model.set_attn_implementation(TILED_SDPA)


def use_flex_attention(model: PreTrainedModel) -> None:
    """Switch a model from tiled attention to `block_sparse_attention`, unless fast paths are off."""
    if not fast_paths_enabled():
        return
    if model.config._attn_implementation != TILED_SDPA:
        raise InputError(
            f"A {model.config.model_type} model cannot run on FlexAttention here. "
            f"Leave out {setting('model.flex_attention')}."
        )
    model.set_attn_implementation(BLOCK_SPARSE)


def tiled_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    """Attend tile by tile for a long row under a tree's mask on a CPU, and by plain SDPA otherwise.

    Like Hugging Face's attention functions, it takes [rows, heads, width, dim] and returns [rows, width, heads, dim].
    """
    mask = attention_mask
    is_tree = mask is not None and mask.is_floating_point()
    use_tiles = is_tree and query.shape[2] > 2 * TILE_SIZE
    is_decoding = query.shape[2] < key.shape[2]
    needs_no_causal_mask = mask is not None or query.shape[2] == 1
    if query.is_cpu and is_decoding and not use_tiles and needs_no_causal_mask:
        return _attend_by_key_head(query, key, value, mask, kwargs.get("scaling"), kwargs.get("dropout", 0.0)), None
    if not query.is_cpu or (is_decoding and not use_tiles):
        return sdpa_attention_forward(module, query, key, value, mask, **kwargs)
    # The CPU kernel's backward pass is slower in bf16. A pass without one must round alike, or PPO's ratio is not 1.
    output_dtype = query.dtype
    dtype = torch.promote_types(query.dtype, torch.float32)
    query = query.to(dtype)
    key = key.to(dtype)
    value = value.to(dtype)
    with torch.autocast("cpu", enabled=False):
        if use_tiles:
            output = _attend_in_tiles(query, key, value, mask, kwargs.get("scaling"), kwargs.get("dropout", 0.0))
        else:
            if mask is not None and is_tree:
                mask = mask.to(dtype)
            output, _ = sdpa_attention_forward(module, query, key, value, mask, **kwargs)
    return output.to(output_dtype), None


def block_sparse_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    """Attend by FlexAttention for a row that suits it, and by `tiled_attention` for any other."""
    if attention_mask is not None and suits_flex(query, attention_mask, kwargs.get("dropout")):
        return attend_by_blocks(query, key, value, attention_mask, kwargs.get("scaling")), None
    return tiled_attention(module, query, key, value, attention_mask, **kwargs)


def _attend_by_key_head(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None, dropout: float
) -> Tensor:
    """Attend with the heads that share a key head as one longer query, so that the cache is not copied for each."""
    rows, heads, width, _ = query.shape
    sharing = heads // key.shape[1]
    grouped = query.reshape(rows, key.shape[1], sharing * width, -1)
    mask = None if mask is None else mask.repeat(1, 1, sharing, 1)
    output = nn.functional.scaled_dot_product_attention(grouped, key, value, mask, dropout, scale=scale)
    return output.reshape(rows, heads, width, -1).transpose(1, 2).contiguous()


def _attend_in_tiles(
    query: Tensor, key: Tensor, value: Tensor, mask: Any, scale: float | None, dropout: float
) -> Tensor:
    # Given a mask, Hugging Face's function would copy each key for all the heads that share it.
    attend = partial(nn.functional.scaled_dot_product_attention, dropout_p=dropout, scale=scale, enable_gqa=True)
    if mask not in _tiles_by_mask:
        _tiles_by_mask[mask] = [_split_into_tiles(row_mask, query.dtype) for row_mask in mask.split(1)]
    rows = zip(query.split(1), key.split(1), value.split(1), _tiles_by_mask[mask], strict=True)
    outputs = []
    for row_queries, row_keys, row_values, tiles in rows:
        for tile_queries, tile in zip(row_queries.split(TILE_SIZE, 2), tiles, strict=True):
            tile_keys = row_keys.index_select(2, tile.visible_keys)
            tile_values = row_values.index_select(2, tile.visible_keys)
            outputs.append(attend(tile_queries, tile_keys, tile_values, tile.mask).transpose(1, 2))
    return torch.cat(outputs, dim=1)[0].unflatten(0, (len(mask), -1))


def _split_into_tiles(row_mask: Tensor, dtype: torch.dtype) -> list[_Tile]:
    tiles = []
    for tile_mask in row_mask.split(TILE_SIZE, 2):
        is_visible = tile_mask > torch.finfo(tile_mask.dtype).min
        visible_keys = is_visible.flatten(0, 2).any(0).nonzero()[:, 0]
        tiles.append(_Tile(visible_keys, tile_mask.index_select(3, visible_keys).to(dtype)))
    return tiles


AttentionInterface.register(TILED_SDPA, tiled_attention)
AttentionMaskInterface.register(TILED_SDPA, sdpa_mask)
AttentionInterface.register(BLOCK_SPARSE, block_sparse_attention)
AttentionMaskInterface.register(BLOCK_SPARSE, sdpa_mask)
