"""PyHessian's power iteration (Yao et al., arXiv 1912.07145), which the annealing paper uses, on our products."""

import torch
from torch import Tensor, nn

from modules.curvature.hessian import Hessian
from modules.curvature.lanczos import Eigenpairs


def run_pyhessian(hessian: Hessian, top: int, tolerance: float, seed: int) -> Eigenpairs:
    """Find the eigenvalues of the largest magnitude with PyHessian's power iteration, in the order found.

    It stops when they change little, which says nothing of their error, so one more product each gives their residuals.

    It sees only a placeholder, whose mode and gradients it is welcome to change. It draws from the global generator.
    """
    import pyhessian

    space = hessian.space

    def multiply(vectors: list[Tensor]) -> tuple[float, list[Tensor]]:
        product = space.gather(hessian(space.keep(vectors[0].to(space.dtype))))
        return float((product * vectors[0]).sum()), [product]

    placeholder = nn.ParameterList([torch.zeros(()).expand(space.size)])
    estimator = pyhessian.hessian(placeholder, criterion=None, dataloader=[], cuda=False)
    estimator.dataloader_hv_product = multiply
    torch.default_generator.manual_seed(seed)
    values, eigenvectors = estimator.eigenvalues(top_n=min(top, space.size))
    vectors = torch.stack([space.keep(vector.to(space.dtype)) for (vector,) in eigenvectors])
    pairs = zip(values, vectors, strict=True)
    residual = max(space.length(hessian(vector) - value * vector) / (abs(value) or 1) for value, vector in pairs)
    return Eigenpairs(values, None, residual, residual <= tolerance, vectors)
