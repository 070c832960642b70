"""What random vectors tell of the whole spectrum: its sum and its density."""

from collections.abc import Iterator

import torch
from scipy.linalg import eigh_tridiagonal
from torch import Tensor

from modules.curvature.hessian import Hessian
from modules.curvature.space import Space


def sample_trace(hessian: Hessian, samples: int) -> Tensor:
    """Return Hutchinson's zᵀHz for vectors z of random signs, as each weight's term, [samples, weights].

    The mean of any weights' terms is the trace of their own block of the Hessian.
    """
    space = hessian.space
    return torch.stack([space.dots_by_weight(hessian(signs), signs) for signs in _signs(space, samples)])


def estimate_density(hessian: Hessian, samples: int, steps: int) -> list[tuple[float, float]]:
    """Estimate the spectral density by stochastic Lanczos quadrature.

    The result is (eigenvalue, fraction of all eigenvalues) in rising order, and the fractions add up to 1.

    It keeps no basis. Lost orthogonality only splits a share between two copies of its eigenvalue.
    """
    space = hessian.space
    nodes: list[tuple[float, float]] = []
    for vector in _signs(space, samples):
        vector = vector.div_(space.size**0.5)
        before = torch.zeros(())
        diagonal = []
        beside = [0.0]
        for _ in range(min(steps, space.size)):
            rest = hessian(vector).sub_(before, alpha=beside[-1])
            diagonal.append(space.dot(rest, vector))
            beside.append(space.length(rest.sub_(vector, alpha=diagonal[-1])))
            if beside[-1] <= 1e-6 * max(map(abs, diagonal)):
                break
            vector, before = rest.div_(beside[-1]), vector
        values, vectors = eigh_tridiagonal(diagonal, beside[1:-1])
        nodes += zip(values.tolist(), (vectors[0] ** 2 / samples).tolist(), strict=True)
    return sorted(nodes)


def _signs(space: Space, count: int) -> Iterator[Tensor]:
    """Yield vectors of random signs.

    They are the same at every measurement, so that a series moves with the Hessian and not with the draw.
    """
    generator = torch.Generator().manual_seed(0)
    for _ in range(count):
        bits = space.draw(lambda size: torch.randint(2, (size,), generator=generator, dtype=space.dtype))
        yield bits.mul_(2).sub_(1)
