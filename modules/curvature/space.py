"""Vectors with an entry for each measured parameter. They stay on the host, and each rank holds a slice."""

import math
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from modules.ranks import gather_slices, own_range, own_slice, rank_and_count, sum_over_ranks

COLUMNS_AT_ONCE = 2**18  # bounds the scratch space, and the rounding in a float32 sum


class Space:
    """Lays out and multiplies vectors, of which a rank holds its slice of each weight, one after another.

    All ranks must make the same calls.

    Args:
        shapes: The measured weights' whole shapes.
        dtype: The vectors' type.
    """

    def __init__(self, shapes: Sequence[Sequence[int]], dtype: torch.dtype = torch.float32) -> None:
        self.shapes = [torch.Size(shape) for shape in shapes]
        self.dtype = dtype
        self.sizes = [shape.numel() for shape in self.shapes]
        self.size = sum(self.sizes)
        self.own_sizes = [len(own_range(size)) for size in self.sizes]
        self.own_size = sum(self.own_sizes)

    def split(self, vector: Tensor) -> Sequence[Tensor]:
        """Return views of this rank's slice of each weight."""
        return vector.split(self.own_sizes)

    def join(self, wholes: Iterable[Tensor]) -> Tensor:
        """Return the vector that has these entries, which come weight by weight and whole."""
        vector = torch.empty(self.own_size, dtype=self.dtype)
        for part, whole in zip(self.split(vector), wholes, strict=True):
            part.copy_(own_slice(whole))
        return vector

    def draw(self, sample: Callable[[int], Tensor]) -> Tensor:
        """Return a vector of `sample(count)`'s entries. It is the same on any number of ranks."""
        return self.join(map(sample, self.sizes))

    def keep(self, whole: Tensor) -> Tensor:
        """Return this rank's part of a flat vector that holds all ranks'."""
        return whole.cpu() if rank_and_count()[1] == 1 else self.join(whole.split(self.sizes))

    def gather(self, vector: Tensor) -> Tensor:
        """Return all ranks' parts as one flat vector."""
        if rank_and_count()[1] == 1:
            return vector
        whole = vector.new_zeros(self.size)
        for weight, part in zip(whole.split(self.sizes), self.split(vector), strict=True):
            own_slice(weight).copy_(part)
        return sum_over_ranks(whole)

    def gather_weight(self, vector: Tensor, index: int) -> Tensor:
        """Return all ranks' entries for one weight, in its shape."""
        return gather_slices(self.split(vector)[index], self.shapes[index])

    def dot(self, first: Tensor, second: Tensor) -> float:
        return float(sum_over_ranks(own_dot(first, second)))

    def length(self, vector: Tensor) -> float:
        return math.sqrt(self.dot(vector, vector))

    def dots_by_weight(self, first: Tensor, second: Tensor) -> Tensor:
        """Return each weight's term of the dot product, [weights], in float64."""
        return sum_over_ranks(torch.stack([*map(own_dot, self.split(first), self.split(second))]))


def own_dot(rows: Tensor, vector: Tensor) -> Tensor:
    """Return `rows @ vector` in float64, on the host, from this rank's entries alone.

    On a CPU, one float32 sum over 135 million squares comes out 3% short.
    """
    parts = zip(rows.split(COLUMNS_AT_ONCE, -1), vector.split(COLUMNS_AT_ONCE), strict=True)
    return torch.stack([block @ part for block, part in parts]).cpu().sum(0, dtype=torch.float64)
