"""What random vectors tell of the whole spectrum: its sum and its density."""

from collections.abc import Iterator
from statistics import fmean, stdev

import torch
from scipy.linalg import eigh_tridiagonal
from torch import Tensor

from modules.curvature.hessian import Hessian


def estimate_trace(hessian: Hessian, samples: int) -> tuple[float, float]:
    """Return hutchinson's mean of zᵀHz over vectors of random signs, and its standard error."""
    values = [float(hessian(signs).mul_(signs).sum()) for signs in _signs(hessian, samples)]
    return fmean(values), stdev(values) / samples**0.5


def estimate_density(hessian: Hessian, samples: int, steps: int) -> list[tuple[float, float]]:
    """Estimate the spectral density by stochastic Lanczos quadrature.

    The result is (eigenvalue, fraction of all eigenvalues) in rising order, and the fractions add up to 1.

    It keeps no basis. Lost orthogonality only splits a share between two copies of its eigenvalue.
    """
    nodes: list[tuple[float, float]] = []
    for vector in _signs(hessian, samples):
        vector = vector.div_(hessian.size**0.5)
        before = torch.zeros(())
        diagonal = []
        beside = [0.0]
        for _ in range(min(steps, hessian.size)):
            rest = hessian(vector).sub_(before, alpha=beside[-1])
            diagonal.append(float((rest * vector).sum()))
            beside.append(float(rest.sub_(vector, alpha=diagonal[-1]).square().sum().sqrt()))
            if beside[-1] <= 1e-6 * max(map(abs, diagonal)):
                break
            vector, before = rest.div_(beside[-1]), vector
        values, vectors = eigh_tridiagonal(diagonal, beside[1:-1])
        nodes += zip(values.tolist(), (vectors[0] ** 2 / samples).tolist(), strict=True)
    return sorted(nodes)


def _signs(hessian: Hessian, count: int) -> Iterator[Tensor]:
    """Yield vectors of random signs.

    They are the same at every measurement, so that a series moves with the Hessian and not with the draw.
    """
    generator = torch.Generator().manual_seed(0)
    for _ in range(count):
        yield torch.randint(2, (hessian.size,), generator=generator, dtype=hessian.dtype).mul_(2).sub_(1)
