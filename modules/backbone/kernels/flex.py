"""FlexAttention for prefix trees on a GPU. It skips the blocks that the mask hides, where SDPA computes them all."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.weak import WeakIdKeyDictionary

DEVICE_TYPE = "cuda"  # elsewhere it has no backward pass
LEAST_WIDTH = 1024  # eight of its blocks
LEAST_HEAD_DIM = 16  # its kernels' own limit

_blocks_by_mask = WeakIdKeyDictionary()  # every layer gets the same mask


def suits_flex(query: Tensor, mask: Tensor, dropout: float | None) -> bool:
    """Whether a row runs on FlexAttention. Only shapes and settings decide, so a repeated run takes the same kernels.

    It has no dropout and no second derivative. Whoever needs the latter has turned SDPA's fused kernels off.
    """
    _, _, width, head_dim = query.shape
    is_tree = mask.is_floating_point()
    large_enough = width >= LEAST_WIDTH and head_dim >= LEAST_HEAD_DIM
    fused_allowed = torch.backends.cuda.mem_efficient_sdp_enabled()
    return query.device.type == DEVICE_TYPE and is_tree and large_enough and fused_allowed and not dropout


def attend_by_blocks(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None) -> Tensor:
    """[rows, heads, width, dim] in, [rows, width, heads, dim] out, as SDPA gives under the additive `mask`."""
    if mask not in _blocks_by_mask:
        visible = mask[:, 0] == 0
        rows, queries, keys = visible.shape
        _blocks_by_mask[mask] = create_block_mask(
            lambda row, _, q, k: visible[row, q, k], rows, None, queries, keys, mask.device
        )
    query, key = query.to(value.dtype), key.to(value.dtype)  # under autocast, rotary positions widen these two
    output = compiled_kernel()(query, key, value, block_mask=_blocks_by_mask[mask], scale=scale, enable_gqa=True)
    return output.transpose(1, 2).contiguous()


@cache
def compiled_kernel() -> Any:
    return torch.compile(flex_attention, dynamic=True)
