"""FlexAttention for prefix trees on a GPU. It skips the blocks that the mask hides, where SDPA computes them all.

Whether that pays depends on the card, the row and the heads. So the first row of each kind runs on both kernels, and
FlexAttention is kept only if it works, agrees with SDPA and is faster.
"""

import time
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.weak import WeakIdKeyDictionary

LEAST_WIDTH = 1024  # eight of its blocks
TOLERANCE = 0.02  # of a result's norm; bf16 rounds to 0.004
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]

flex_wins: dict[tuple, bool] = {}  # by kind of row
_blocks_by_mask = WeakIdKeyDictionary()  # every layer gets the same mask


def faster_attention(sdpa: Attend, inputs: tuple[Tensor, Tensor, Tensor], mask: Tensor, scale: float | None) -> Tensor:
    """[rows, heads, width, dim] in, [rows, width, heads, dim] out, as `sdpa` gives under the additive `mask`."""

    def flex(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if mask not in _blocks_by_mask:
            seen, (rows, _, queries, keys) = mask[:, 0] == 0, mask.shape
            _blocks_by_mask[mask] = create_block_mask(
                lambda row, _, q, k: seen[row, q, k], rows, None, queries, keys, mask.device
            )
        query, key = query.to(value.dtype), key.to(value.dtype)  # under autocast, rotary positions widen these two
        output = _compiled()(query, key, value, block_mask=_blocks_by_mask[mask], scale=scale, enable_gqa=True)
        return output.transpose(1, 2).contiguous()

    _, heads, width, dim = inputs[0].shape
    kind = (width.bit_length(), heads, dim, inputs[2].dtype, any(each.requires_grad for each in inputs))
    if kind not in flex_wins:
        flex_wins[kind] = _beats(flex, sdpa, inputs)
    return (flex if flex_wins[kind] else sdpa)(*inputs)


@cache
def _compiled() -> Any:
    return torch.compile(flex_attention, dynamic=True)


def _beats(flex: Attend, sdpa: Attend, inputs: tuple[Tensor, ...]) -> bool:
    # Inside a checkpointed block, what the trial saves must not count as the block's.
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
        expected, to_beat = _trial(sdpa, inputs)
        try:
            found, seconds = _trial(flex, inputs)
        except Exception as error:  # compiling needs Triton, a C compiler and enough shared memory
            warnings.warn(f"Keeping to SDPA, since FlexAttention failed: {error!r:.200}", stacklevel=1)
            return False
    agrees = all((a - b).norm() <= TOLERANCE * b.norm() for a, b in zip(found, expected, strict=True))
    return agrees and seconds < to_beat


def _trial(attend: Attend, inputs: tuple[Tensor, ...]) -> tuple[list[Tensor], float]:
    """The output and any gradients, and the shortest of three times: the first may compile."""
    leaves, times = [each.detach().requires_grad_(each.requires_grad) for each in inputs], []
    for _ in range(3):
        began, results = time.perf_counter(), [attend(*leaves)]
        if results[0].requires_grad:
            results += torch.autograd.grad(results[0].square().sum(), [each for each in leaves if each.requires_grad])
        if leaves[0].is_cuda:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return [each.detach().float() for each in results], min(times)
