"""PyHessian's power iteration (Yao et al., arXiv 1912.07145), which the annealing paper uses, on our products."""

import torch
from torch import Tensor, nn

from modules.curvature.basis import length_of
from modules.curvature.hessian import Hessian
from modules.curvature.lanczos import Eigenpairs


def run_pyhessian(hessian: Hessian, top: int, tolerance: float, seed: int) -> Eigenpairs:
    """Find the eigenvalues of the largest magnitude with PyHessian's power iteration, in the order found.

    It stops when they change little, which says nothing of their error, so one more product each gives their residuals.

    It sees only a placeholder, whose mode and gradients it is welcome to change. It draws from the global generator.
    """
    import pyhessian

    def multiply(vectors: list[Tensor]) -> tuple[float, list[Tensor]]:
        product = hessian(vectors[0].to(hessian.dtype))
        return float((product * vectors[0]).sum()), [product]

    placeholder = nn.ParameterList([torch.zeros(()).expand(hessian.size)])
    estimator = pyhessian.hessian(placeholder, criterion=None, dataloader=[], cuda=False)
    estimator.dataloader_hv_product = multiply
    torch.default_generator.manual_seed(seed)
    values, eigenvectors = estimator.eigenvalues(top_n=min(top, hessian.size))
    vectors = torch.stack([vector for (vector,) in eigenvectors])
    pairs = zip(values, vectors, strict=True)
    residual = max(length_of(hessian(vector) - value * vector) / (abs(value) or 1) for value, vector in pairs)
    return Eigenpairs(values, None, residual, residual <= tolerance, vectors)
