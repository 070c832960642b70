"""FlexAttention for prefix trees on a GPU. It skips the blocks that the mask hides, where SDPA computes them all."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.weak import WeakIdKeyDictionary

DEVICE_TYPE = "cuda"  # elsewhere it has no backward pass
LEAST_WIDTH = 1024  # of a row, in tokens: eight of FlexAttention's blocks
LEAST_HEAD_DIM = 16  # its kernels' own limit

_blocks_by_mask = WeakIdKeyDictionary()  # a cache, since every layer gets the same mask


def suits_flex(query: Tensor, mask: Tensor, dropout: float | None) -> bool:
    """Return whether a row runs on FlexAttention.

    Only shapes and settings decide, so a repeated run takes the same kernels. FlexAttention has no dropout and no
    second derivative. Whoever needs the latter has turned SDPA's fused kernels off.
    """
    _, _, width, head_dim = query.shape
    is_tree = mask.is_floating_point()
    large_enough = width >= LEAST_WIDTH and head_dim >= LEAST_HEAD_DIM
    fused_allowed = torch.backends.cuda.mem_efficient_sdp_enabled()
    return query.device.type == DEVICE_TYPE and is_tree and large_enough and fused_allowed and not dropout


def attend_by_blocks(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None) -> Tensor:
    """Attend as SDPA does under the additive `mask`, from [rows, heads, width, dim] to [rows, width, heads, dim]."""
    if mask not in _blocks_by_mask:
        visible = mask[:, 0] == 0

        def is_visible(row: Tensor, head: Tensor, query_index: Tensor, key_index: Tensor) -> Tensor:
            return visible[row, query_index, key_index]

        row_count, query_count, key_count = visible.shape
        _blocks_by_mask[mask] = create_block_mask(is_visible, row_count, None, query_count, key_count, mask.device)
    query = query.to(value.dtype)  # under autocast, rotary positions make queries and keys float32
    key = key.to(value.dtype)
    output = compiled_kernel()(query, key, value, block_mask=_blocks_by_mask[mask], scale=scale, enable_gqa=True)
    return output.transpose(1, 2).contiguous()


@cache
def compiled_kernel() -> Any:
    return torch.compile(flex_attention, dynamic=True)
