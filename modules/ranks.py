"""Communication between ranks, and weights that ZeRO-3 has sharded. All of it also works in a single process."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from datamodules import InputError
from modules.out_of_memory import OUT_OF_MEMORY, typed_out_of_memory

T = TypeVar("T")
_RAISED_ON_ALL = "raised_on_all_ranks"  # marks an error of which the other ranks know


def gather_in_order(batches: list[list[T]]) -> list[T]:
    """Return every rank's outputs, in the order that one process would have made them.

    `batches` holds this rank's outputs for each batch of a `WindowLoader`, with none for a filler.
    """
    ranks: list[Any] = [batches]
    if _distributed():
        ranks *= distributed.get_world_size()
        distributed.all_gather_object(ranks, batches)
    return [output for step in zip(*ranks, strict=True) for batch in step for output in batch]


def on_any_rank(holds: bool, device: torch.device) -> bool:
    """Return whether a condition holds on any rank. All ranks must call this together."""
    if not _distributed():
        return holds
    distributed.all_reduce(count := torch.tensor(int(holds), device=device))
    return bool(count)


def sum_over_ranks(tensor: Tensor) -> Tensor:
    """Add up a tensor over all ranks, in place. NCCL takes a host tensor by way of the GPU."""
    if _distributed():
        carried = tensor.cuda() if distributed.get_backend() == "nccl" else tensor
        distributed.all_reduce(carried)
        tensor.copy_(carried)
    return tensor


def gather_tensor(tensor: Tensor, group: Any = None) -> list[Tensor]:
    """Return every rank's version of a host tensor. It has the signature of a torchmetrics `dist_sync_fn`."""
    rank, world_size = rank_and_count()
    stacked = tensor.new_zeros(world_size, *tensor.shape)
    stacked[rank] = tensor
    return list(sum_over_ranks(stacked))


@contextmanager
def failing_together() -> Iterator[None]:
    """Raise on all ranks if the block raises on any.

    Otherwise a rank that ran out of memory would leave the others in a collective that it never joins. Call
    `raise_others_failure` before any collective inside the block.
    """
    try:
        with typed_out_of_memory():
            yield
    except Exception as error:
        if not hasattr(error, _RAISED_ON_ALL):
            sum_over_ranks(torch.tensor(1))
            rank, _ = rank_and_count()
            gather_in_order([[_as_raised_elsewhere(error, rank)]])
            setattr(error, _RAISED_ON_ALL, True)
        raise
    raise_others_failure()


def raise_others_failure() -> None:
    """Raise the error with which another rank has left `failing_together`, if any has."""
    if _distributed() and sum_over_ranks(torch.tensor(0)):
        errors: list[Exception] = gather_in_order([[]])
        setattr(errors[0], _RAISED_ON_ALL, True)
        raise errors[0]


def _as_raised_elsewhere(error: Exception, rank: int) -> Exception:
    """Return the error for the other ranks to raise, which is of a type that can be pickled."""
    if isinstance(error, InputError):
        return InputError(str(error))
    if isinstance(error, OUT_OF_MEMORY):
        return MemoryError(f"Rank {rank} ran out of memory.")
    return RuntimeError(f"On rank {rank}: {error}")


def is_sharded(weight: Tensor) -> bool:
    """Return whether ZeRO-3 has divided a weight over the ranks."""
    return hasattr(weight, "ds_id")


def whole_shape(weight: Tensor) -> torch.Size:
    """Return a weight's shape, also while ZeRO-3 has sharded it."""
    return torch.Size(getattr(weight, "ds_shape", weight.shape))


def count_parameters(weight: Tensor) -> int:
    """Return the number of elements in a weight, also while ZeRO-3 has sharded it."""
    return whole_shape(weight).numel()


def own_range(size: int) -> range:
    """Return this rank's part of `size` entries. The last ranks' may be shorter, or empty."""
    rank, ranks = rank_and_count()
    longest = -(-size // ranks)
    return range(size)[rank * longest : (rank + 1) * longest]


def own_slice(whole: Tensor) -> Tensor:
    """Return this rank's part of a tensor, flat. Of a contiguous tensor, that is a view."""
    part = own_range(whole.numel())
    return whole.flatten()[part.start : part.stop]


def gather_slices(part: Tensor, shape: torch.Size) -> Tensor:
    """Return the tensor of which each rank gives its `own_slice`."""
    if not _distributed():
        return part.view(shape)
    whole = part.new_zeros(shape)
    own_slice(whole).copy_(part)
    return sum_over_ranks(whole)


def gather_weight(weight: Tensor) -> Tensor:
    """Return a whole copy of a weight, also of one that ZeRO-3 has sharded."""
    if not is_sharded(weight):
        return weight.data.clone()
    from deepspeed.runtime.zero import GatheredParameters

    with GatheredParameters([weight]):
        return weight.data  # the weight lets go of this memory as the context ends


def rank_and_count() -> tuple[int, int]:
    """Return this process's rank, and the number of ranks."""
    return (distributed.get_rank(), distributed.get_world_size()) if _distributed() else (0, 1)


def _distributed() -> bool:
    return distributed.is_available() and distributed.is_initialized()
