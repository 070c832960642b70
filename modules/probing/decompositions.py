"""Matrix decompositions for states on any device. Apple's MPS lacks them, so only CUDA keeps them off the host."""

import torch
from torch import Tensor


def eigenpairs(symmetric: Tensor) -> tuple[Tensor, Tensor]:
    """Return a symmetric matrix's eigenvalues in ascending order, and its eigenvectors as columns."""
    values, vectors = torch.linalg.eigh(_where_supported(symmetric))
    return values.to(symmetric.device), vectors.to(symmetric.device)


def orthonormal_columns(matrix: Tensor) -> Tensor:
    """Return an orthonormal basis of a matrix's columns: Q of its QR decomposition."""
    return torch.linalg.qr(_where_supported(matrix)).Q.to(matrix.device)


def _where_supported(matrix: Tensor) -> Tensor:
    return matrix if matrix.is_cuda else matrix.cpu()
