"""The ends of a symmetric operator's spectrum, by band Lanczos with thick restarts.

The search starts from as many vectors as eigenvalues are wanted at the top. From a single one it would see two equal or
close eigenvalues as one, and give the third as the second, with a small residual.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from modules.curvature.basis import Basis

# Shares of the largest magnitude, which stand in for a smaller |λ| in a relative residual. The low end is often a crowd
# near 0, which no search could resolve.
TOP_FLOOR, LOW_FLOOR = 0.01, 0.25


@dataclass(frozen=True)
class Eigenpairs:
    largest: list[float]  # falling
    smallest: float | None
    residual: float  # the greatest ‖Hv - λv‖ / |λ| among them
    converged: bool
    vectors: Tensor  # [the largest and then the smallest, this rank's columns]

    def named(self) -> dict[str, float]:
        """In the order of `vectors`."""
        largest = {f"lambda_{n if n > 1 else 'max'}": value for n, value in enumerate(self.largest, 1)}
        return largest | ({} if self.smallest is None else {"lambda_min": self.smallest})


def least_basis_size(top: int) -> int:
    return 3 * top + 4


def find_extremes(
    product: Callable[[Tensor], Tensor],
    size: int,
    *,
    top: int = 2,
    smallest: bool = True,
    tolerance: float = 1e-3,
    max_products: int = 200,
    basis_size: int = 32,
    dtype: torch.dtype = torch.float32,
    guesses: Tensor | None = None,
    seed: int = 0,
) -> Eigenpairs:
    """The `top` largest algebraic eigenvalues, and the smallest. All ranks must call this.

    Args:
        product: Multiplies a whole vector.
        size: The operator's order.
        top: How many of the largest.
        smallest: Whether to find the smallest too.
        tolerance: Stop at this relative residual. Each value then has an eigenvalue at most that far off.
        max_products: Stop here in any case.
        basis_size: The most vectors to hold.
        dtype: The vectors' type.
        guesses: An earlier result's `vectors`, to start from.
        seed: Seeds the start.
    """
    top, basis = min(top, size), Basis(basis_size, size, dtype, seed)
    for n in range(top):
        # A guess gets as much noise again. Alone it could be an eigenvector still, but no longer of the largest.
        basis.add(basis.draw() if guesses is None else basis.draw().add_(guesses[n::top].sum(0)))

    # With V the basis, and its first `done` vectors multiplied: H V[:done] = V projected[:, :done].
    projected, done = torch.zeros(basis_size, basis_size, dtype=torch.float64), 0
    for _ in range(max(top, max_products)):
        coordinates = basis.add(product(basis.whole(done))[basis.own])
        projected[: basis.count, done] = coordinates
        done += 1
        if done < top:
            continue
        known = projected[: basis.count, :done]
        values, rotation = _ritz_pairs(known)
        wanted = [*range(top), *[done - 1] * smallest]
        floors = torch.tensor([TOP_FLOOR] * top + [LOW_FLOOR] * smallest) * values.abs().max()
        scales = values[wanted].abs().maximum(floors)
        misfit = (known @ rotation[:done] - rotation * values)[:, wanted].norm(dim=0)
        residual = float((misfit / scales.clamp(torch.finfo(torch.float64).tiny)).max())
        found, vectors = values[wanted].tolist(), rotation[:, wanted]
        if residual <= tolerance or done == size:
            break
        if basis.count == basis_size < size:
            change, done = _restart(rotation, top, smallest)
            basis.recombine(change)
            kept, vectors = change.T @ known @ change[: known.shape[1], :done], change.T @ vectors
            projected.zero_()[: basis.count, :done] = kept

    basis.recombine(vectors)
    return Eigenpairs(
        found[:top], found[top] if smallest else None, residual, residual <= tolerance, basis.slices().clone()
    )


def _ritz_pairs(known: Tensor) -> tuple[Tensor, Tensor]:
    """Falling values, and their vectors' coordinates in the whole basis."""
    square = known[: known.shape[1]]
    values, rotation = torch.linalg.eigh((square + square.T) / 2)
    return values.flip(0), torch.nn.functional.pad(rotation.flip(1), (0, 0, 0, len(known) - len(square)))


def _restart(rotation: Tensor, top: int, smallest: bool) -> tuple[Tensor, int]:
    """The next basis in this one's coordinates, and how many of its vectors have been multiplied.

    Those are the Ritz vectors at the ends. The vectors that still wait for their products follow.
    """
    count, done = rotation.shape
    spare = (done - top - smallest) // 2
    low = smallest * (1 + spare // 3)
    kept = [*range(top + spare - spare // 3 * smallest), *range(done - low, done)]
    return torch.cat([rotation[:, kept], torch.eye(count, dtype=rotation.dtype)[:, done:]], 1), len(kept)
