"""The orthonormal vectors of a Lanczos search."""

from collections.abc import Iterator

import torch
from torch import Tensor

from modules.curvature.space import COLUMNS_AT_ONCE, Space
from modules.ranks import sum_over_ranks

HALF_SCALE = 2.0**15  # a unit vector's entries times this fit float16, and its small ones keep their digits
MOST_SUBTRACTIONS = 4


class Basis:
    """Up to `capacity` orthonormal vectors of a space.

    With `halved` they are stored in float16, which moves each by about 0.0002. Arithmetic stays in the space's type.
    """

    def __init__(self, capacity: int, space: Space, seed: int, halved: bool = False) -> None:
        self.capacity = capacity
        self.space = space
        self.count = 0
        self._scale = HALF_SCALE if halved else 1.0
        self._rows = torch.empty(capacity, space.own_size, dtype=torch.float16 if halved else space.dtype)
        self._overlap = 1e-5 if halved else 10 * torch.finfo(space.dtype).eps  # what is let pass between two vectors
        self._generator = torch.Generator().manual_seed(seed)

    def __getitem__(self, index: int | slice) -> Tensor:
        """Return a copy of a vector, or of several, with this rank's entries."""
        return self._rows[index].to(self.space.dtype, copy=True).div_(self._scale)

    def draw(self) -> Tensor:
        """Return a random vector of about unit length."""
        space = self.space
        vector = space.draw(lambda count: torch.randn(count, dtype=space.dtype, generator=self._generator))
        return vector.div_(space.size**0.5)

    def add(self, vector: Tensor) -> Tensor:
        """Extend the basis to span `vector`, which is overwritten. Returns its coordinates in float64.

        If it is spanned already, a random direction joins in its place, so that the search goes on elsewhere.
        """
        coordinates = self._project_out(vector)
        length = torch.tensor([self.space.length(vector)], dtype=torch.float64)
        if not (coordinates.sum() + length).isfinite():
            raise FloatingPointError("a Hessian-vector product is not finite")
        if self.count == self.space.size:
            return coordinates
        if length > 10 * torch.finfo(vector.dtype).eps * coordinates.norm():
            self._rows[self.count] = vector.div_(float(length) / self._scale)
            self.count += 1
        else:
            self.add(self.draw())
        return torch.cat([coordinates, length])

    def recombine(self, weights: Tensor) -> None:
        """Replace the vectors by combinations of them, in place. `weights` is [count, new count]."""
        mixing = weights.T.to(self.space.dtype)
        for stored, block in zip(self._rows.split(COLUMNS_AT_ONCE, 1), self._blocks(), strict=True):
            stored[: len(mixing)] = mixing @ block
        self.count = len(mixing)

    def _blocks(self) -> Iterator[Tensor]:
        """Yield the stored vectors in the space's type, some columns at a time."""
        for columns in self._rows[: self.count].split(COLUMNS_AT_ONCE, 1):
            yield columns.to(self.space.dtype)

    def _project_out(self, vector: Tensor) -> Tensor:
        """Subtract a vector's part in the basis, and return that part's coordinates.

        A subtraction leaves rounding behind, so it is repeated until that is small beside the rest of the vector.
        """
        coordinates = torch.zeros(self.count, dtype=torch.float64)
        left = self._sweep(vector, subtract=None)
        for _ in range(MOST_SUBTRACTIONS):
            coordinates += left
            left = self._sweep(vector, subtract=left)
            if left.norm() <= self._overlap * self.space.length(vector):
                break
        return coordinates

    def _sweep(self, vector: Tensor, subtract: Tensor | None) -> Tensor:
        """Take the combination with these coordinates off `vector`, and return the coordinates of what is left."""
        dots = torch.zeros(self.count, dtype=torch.float64)
        for block, part in zip(self._blocks(), vector.split(COLUMNS_AT_ONCE), strict=True):
            if subtract is not None:
                part.addmv_(block.T, subtract.to(part.dtype), alpha=-1 / self._scale)
            dots += block @ part
        return sum_over_ranks(dots) / self._scale
