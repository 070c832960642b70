"""What ranks must tell each other. In a single process, each of these is a plain answer."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from datamodules import InputError

T = TypeVar("T")


def gather_in_order(batches: list[list[T]]) -> list[T]:
    """Every rank's outputs, in the order that one process would have made them.

    `batches` holds this rank's outputs for each batch of a `WindowLoader`, with none for a filler.
    """
    ranks: list[Any] = [batches]
    if _distributed():
        ranks *= distributed.get_world_size()
        distributed.all_gather_object(ranks, batches)
    return [output for step in zip(*ranks, strict=True) for batch in step for output in batch]


def on_any_rank(holds: bool, device: torch.device) -> bool:
    if not _distributed():
        return holds
    distributed.all_reduce(count := torch.tensor(int(holds), device=device))
    return bool(count)


def sum_over_ranks(tensor: Tensor) -> Tensor:
    """In place. NCCL takes a host tensor by way of the GPU."""
    if _distributed():
        carried = tensor.cuda() if distributed.get_backend() == "nccl" else tensor
        distributed.all_reduce(carried)
        tensor.copy_(carried)
    return tensor


@contextmanager
def failing_together() -> Iterator[None]:
    """If the block raises on any rank, it raises on all.

    Otherwise a rank that ran out of memory would leave the others in a collective that it never joins. That can still
    happen at a collective inside the block, such as ZeRO-3's gathering of a weight.
    """
    try:
        yield
    except Exception as error:
        sum_over_ranks(torch.tensor(1))
        cause = "out of memory" if isinstance(error, MemoryError) else str(error)
        gather_in_order([[(rank_and_count()[0], isinstance(error, InputError), cause)]])
        raise
    if sum_over_ranks(torch.tensor(0)):
        failures: list[tuple[int, bool, str]] = gather_in_order([[]])
        rank, is_mistake, cause = failures[0]
        raise InputError(cause) if is_mistake else RuntimeError(f"On rank {rank}: {cause}")


def gather_weight(weight: Tensor) -> Tensor:
    """A whole copy, also of a weight that ZeRO-3 has sharded."""
    if not hasattr(weight, "ds_id"):
        return weight.data.clone()
    from deepspeed.runtime.zero import GatheredParameters

    with GatheredParameters([weight]):
        return weight.data.clone()


def rank_and_count() -> tuple[int, int]:
    return (distributed.get_rank(), distributed.get_world_size()) if _distributed() else (0, 1)


def _distributed() -> bool:
    return distributed.is_available() and distributed.is_initialized()
