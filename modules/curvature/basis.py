"""The orthonormal vectors of a Lanczos search."""

import torch
from torch import Tensor

from modules.curvature.space import COLUMNS_AT_ONCE, Space, own_dot
from modules.ranks import sum_over_ranks


class Basis:
    """Up to `capacity` orthonormal vectors of a space."""

    def __init__(self, capacity: int, space: Space, seed: int) -> None:
        self.capacity = capacity
        self.space = space
        self.count = 0
        self._rows = torch.empty(capacity, space.own_size, dtype=space.dtype)
        self._generator = torch.Generator().manual_seed(seed)

    @property
    def vectors(self) -> Tensor:
        """The vectors so far, [count, this rank's entries]."""
        return self._rows[: self.count]

    def draw(self) -> Tensor:
        """Return a random vector of about unit length."""
        space = self.space
        vector = space.draw(lambda count: torch.randn(count, dtype=space.dtype, generator=self._generator))
        return vector.div_(space.size**0.5)

    def add(self, vector: Tensor) -> Tensor:
        """Extend the basis to span `vector`, which is overwritten. Returns its coordinates in float64.

        If it is spanned already, a random direction joins in its place, so that the search goes on elsewhere.
        """
        coordinates = self._project_out(vector) + self._project_out(vector)  # one pass leaves rounding behind
        length = torch.tensor([self.space.length(vector)], dtype=torch.float64)
        if not (coordinates.sum() + length).isfinite():
            raise FloatingPointError("a Hessian-vector product is not finite")
        if self.count == self.space.size:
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
        for columns in self._rows.split(COLUMNS_AT_ONCE, 1):
            columns[: len(mixing)] = mixing @ columns[: self.count]
        self.count = len(mixing)

    def _project_out(self, vector: Tensor) -> Tensor:
        coordinates = sum_over_ranks(own_dot(self.vectors, vector))
        vector.addmv_(self.vectors.T, coordinates.to(vector.dtype), alpha=-1)
        return coordinates
