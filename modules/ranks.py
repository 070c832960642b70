"""What ranks must tell each other. In a single process, each of these is a plain answer."""

from typing import Any, TypeVar

import torch
from torch import distributed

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


def _distributed() -> bool:
    return distributed.is_available() and distributed.is_initialized()
