"""The ends of a symmetric operator's spectrum, by Lanczos with thick restarts.

From one start vector, Lanczos sees two equal or close eigenvalues as one, and gives the third as the second, with a
small residual. So a short second run looks for such a twin. If there is one, the search starts again from several.

The start is always random. From an earlier search's eigenvectors it would settle on one that another has overtaken.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from scipy.linalg import eigvalsh_tridiagonal
from torch import Tensor

from modules.curvature.basis import Basis
from modules.curvature.space import Space

# Shares of the largest magnitude, which stand in for a smaller |λ| in a relative residual. The low end is often a crowd
# near 0, which no search could resolve.
TOP_FLOOR = 0.01
LOW_FLOOR = 0.25
TWIN_RISK = 0.002  # about the chance of overlooking one


@dataclass(frozen=True)
class Eigenpairs:
    """The eigenvalues that were found, with their vectors and how far they have converged."""

    largest: list[float]  # falling
    smallest: float | None
    residual: float  # the greatest ‖Hv - λv‖ / |λ| among them
    converged: bool
    vectors: Tensor  # [the largest and then the smallest, this rank's entries]

    def named(self) -> dict[str, float]:
        """Return the eigenvalues by name, such as `lambda_max`, in the order of `vectors`."""
        largest = {f"lambda_{number if number > 1 else 'max'}": value for number, value in enumerate(self.largest, 1)}
        return largest | ({} if self.smallest is None else {"lambda_min": self.smallest})


def least_basis_size(top: int) -> int:
    """Return the fewest Lanczos vectors with which the `top` eigenvalues can be found."""
    return 3 * top + 4


def find_extremes(
    product: Callable[[Tensor], Tensor],
    space: Space,
    *,
    top: int = 2,
    smallest: bool = True,
    tolerance: float = 1e-3,
    max_products: int = 200,
    basis_size: int = 32,
    halved: bool = False,
    seed: int = 0,
) -> Eigenpairs:
    """Return the `top` largest algebraic eigenvalues, and the smallest. All ranks must call this.

    Args:
        product: Multiplies a vector.
        space: The vectors' layout.
        top: How many of the largest.
        smallest: Whether to find the smallest too.
        tolerance: Stop at this relative residual. Each value then has an eigenvalue at most that far off.
        max_products: Stop here in any case.
        basis_size: The most vectors to hold.
        halved: Whether to hold them in float16.
        seed: Seeds the start.
    """
    basis = Basis(basis_size, space, seed, halved)
    search = _Search(product, basis, min(top, space.size), smallest, tolerance, max_products)
    search.converge(1)
    settled = search.residual <= tolerance and search.rules_out_twin()
    if not settled and search.products_left > 2 * top:
        search.converge(search.top)
        settled = search.residual <= tolerance
    largest = search.values[: search.top]
    lowest = search.values[-1] if smallest else None
    return Eigenpairs(largest, lowest, search.residual, settled, basis[: len(search.values)])


@dataclass
class _Search:
    """One Lanczos search for eigenvalues. After `converge`, the basis begins with the eigenvectors of `values`."""

    product: Callable[[Tensor], Tensor]
    basis: Basis
    top: int
    smallest: bool
    tolerance: float
    products_left: int

    def converge(self, starts: int) -> None:
        basis = self.basis
        top = self.top
        smallest = self.smallest
        basis.count = 0
        for _ in range(starts):
            basis.add(basis.draw())

        # With V the basis, and its first `done` vectors multiplied: H V[:done] = V projected[:, :done].
        projected = torch.zeros(basis.capacity, basis.capacity, dtype=torch.float64)
        done = 0
        while True:
            coordinates = self._multiply(done)
            projected[: basis.count, done] = coordinates
            done = done + 1
            if done < min(top + smallest, basis.space.size):
                continue
            known = projected[: basis.count, :done]
            values, rotation = _ritz_pairs(known)
            wanted = [*range(top), *[done - 1] * smallest]
            floors = torch.tensor([TOP_FLOOR] * top + [LOW_FLOOR] * smallest) * values.abs().max()
            self.scales = values[wanted].abs().maximum(floors).clamp(torch.finfo(torch.float64).tiny)
            misfits = (known @ rotation[:done] - rotation * values)[:, wanted].norm(dim=0)
            self.values = values[wanted].tolist()
            self.residual = float((misfits / self.scales).max())
            if self.residual <= self.tolerance or done == basis.space.size or self.products_left <= 0:
                self.exhaustive = done == basis.space.size
                return basis.recombine(rotation[:, wanted])
            if basis.count == basis.capacity < basis.space.size:
                change, done = _restart(rotation, top, smallest)
                basis.recombine(change)
                kept = change.T @ known @ change[: known.shape[1], :done]
                projected.zero_()[: basis.count, :done] = kept

    def rules_out_twin(self) -> bool:
        """Run Lanczos from a random vector, away from the eigenvectors found.

        A twin at μ would have a share of about 1 / √size in that vector, and p(μ) times that in the latest one, with
        p(μ) = Π (μ - θ) / Π β over this run's Ritz values and off-diagonals. No share can exceed 1.
        """
        basis = self.basis
        value_count = len(self.values)
        bar = self.values[self.top - 1] + self.tolerance * float(self.scales[self.top - 1])
        higher = [value for value in self.values[: self.top] if value > bar]  # a twin of any other changes nothing
        if self.exhaustive or not higher:
            return True
        basis.add(basis.draw())
        diagonal = list[float]()
        beside = list[float]()
        while self.products_left > 0:
            latest = basis.count - 1
            coordinates = self._multiply(latest).tolist()
            diagonal.append(coordinates[latest])
            ritz_values = eigvalsh_tridiagonal(diagonal, beside)
            if ritz_values[-1] > bar:
                return False
            beside.append(sum(coordinates[latest + 1 :]))
            growth = np.log(higher[-1] - ritz_values).sum() - np.log(np.maximum(beside, 1e-300)).sum()
            if growth > np.log(basis.space.size**0.5 / TWIN_RISK):
                return True
            if basis.count == basis.capacity:  # the recurrence needs only the last two
                basis.recombine(torch.eye(basis.count)[:, [*range(value_count), -2, -1]])
        return False

    def _multiply(self, index: int) -> Tensor:
        self.products_left -= 1
        return self.basis.add(self.product(self.basis[index]))


def _ritz_pairs(known: Tensor) -> tuple[Tensor, Tensor]:
    """Return the Ritz values in falling order, and their vectors' coordinates in the whole basis."""
    square = known[: known.shape[1]]
    values, rotation = torch.linalg.eigh((square + square.T) / 2)
    return values.flip(0), torch.nn.functional.pad(rotation.flip(1), (0, 0, 0, len(known) - len(square)))


def _restart(rotation: Tensor, top: int, smallest: bool) -> tuple[Tensor, int]:
    """Return the next basis in this one's coordinates, and how many of its vectors have been multiplied.

    Those are the Ritz vectors at the ends. The vectors that still wait for their products follow.
    """
    count, done = rotation.shape
    spare = (done - top - smallest) // 2
    low = smallest * (1 + spare // 3)
    kept = [*range(top + spare - spare // 3 * smallest), *range(done - low, done)]
    return torch.cat([rotation[:, kept], torch.eye(count, dtype=rotation.dtype)[:, done:]], 1), len(kept)
