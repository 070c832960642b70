"""Orthonormal vectors of a model's size. They stay on the host, and each rank holds a slice of every one."""

import math

import torch
from torch import Tensor

from modules.ranks import rank_and_count, sum_over_ranks

_COLUMNS_AT_ONCE = 2**18  # bounds the scratch space, and the rounding in a float32 sum


def length_of(vector: Tensor) -> float:
    """Return the Euclidean norm of a vector of a model's size.

    On a CPU, float32's `Tensor.norm` comes out 1.4% short over 135 million entries.
    """
    return math.hypot(*(float(part.double().norm()) for part in vector.split(_COLUMNS_AT_ONCE)))


class Basis:
    """The orthonormal Lanczos vectors. Each rank holds a slice of their columns, on the host."""

    def __init__(self, capacity: int, size: int, dtype: torch.dtype, seed: int) -> None:
        rank, ranks = rank_and_count()
        self.capacity = capacity
        self.size = size
        self.count = 0
        self.columns = slice(size * rank // ranks, size * (rank + 1) // ranks)
        self._rows = torch.empty(capacity, self.columns.stop - self.columns.start, dtype=dtype)
        self._generator = torch.Generator().manual_seed(seed)

    def slices(self) -> Tensor:
        """The vectors' parts that this rank holds, [count, this rank's columns]."""
        return self._rows[: self.count]

    def whole(self, index: int) -> Tensor:
        row = self._rows[index]
        if len(row) == self.size and rank_and_count()[1] == 1:
            return row
        vector = row.new_zeros(self.size)
        vector[self.columns] = row
        return sum_over_ranks(vector)

    def draw(self) -> Tensor:
        """Return this rank's slice of a random vector of about unit length, the same on any number of ranks."""
        return torch.randn(self.size, dtype=self._rows.dtype, generator=self._generator)[self.columns].div_(
            self.size**0.5
        )

    def add(self, vector: Tensor) -> Tensor:
        """Extend the basis to span `vector`, a slice, which is overwritten. Returns its coordinates in float64.

        If it is spanned already, a random direction joins in its place, so that the search goes on elsewhere.
        """
        coordinates = self._project_out(vector) + self._project_out(vector)  # one pass leaves rounding behind
        length = self._dot(vector[None], vector).sqrt()
        if not (coordinates.sum() + length).isfinite():
            raise FloatingPointError("a Hessian-vector product is not finite")
        if self.count == self.size:
            return coordinates
        if length > 10 * torch.finfo(vector.dtype).eps * coordinates.norm():
            torch.div(vector, float(length), out=self._rows[self.count])
            self.count += 1
        else:
            self.add(self.draw())
        return torch.cat([coordinates, length])

    def recombine(self, weights: Tensor) -> None:
        """Replace the vectors by combinations of them, in place. `weights` is [count, new count]."""
        mixing = weights.T.to(self._rows.dtype)
        for columns in self._rows.split(_COLUMNS_AT_ONCE, 1):
            columns[: len(mixing)] = mixing @ columns[: self.count]
        self.count = len(mixing)

    def _project_out(self, vector: Tensor) -> Tensor:
        coordinates = self._dot(self.slices(), vector)
        vector.addmv_(self.slices().T, coordinates.to(vector.dtype), alpha=-1)
        return coordinates

    @staticmethod
    def _dot(rows: Tensor, vector: Tensor) -> Tensor:
        parts = zip(rows.split(_COLUMNS_AT_ONCE, 1), vector.split(_COLUMNS_AT_ONCE), strict=True)
        return sum_over_ranks(torch.stack([block @ part for block, part in parts]).sum(0, dtype=torch.float64))
