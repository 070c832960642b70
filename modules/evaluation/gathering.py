"""Every rank's outputs, in the order that one process would have made them."""

from typing import Any, TypeVar

from torch import distributed

T = TypeVar("T")


def gather_in_order(batches: list[list[T]]) -> list[T]:
    """`batches` holds this rank's outputs for each batch of a `WindowLoader`, with none for a filler."""
    ranks: list[Any] = [batches]
    if distributed.is_available() and distributed.is_initialized():
        ranks *= distributed.get_world_size()
        distributed.all_gather_object(ranks, batches)
    return [output for step in zip(*ranks, strict=True) for batch in step for output in batch]
