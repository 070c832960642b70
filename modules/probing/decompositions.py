"""Matrix decompositions for states on any device. Apple's MPS lacks them, so only CUDA keeps them off the host."""

import torch
from torch import Tensor


def eigenpairs(symmetric: Tensor) -> tuple[Tensor, Tensor]:
    """The eigenvalues in ascending order, and the eigenvectors as columns."""
    values, vectors = torch.linalg.eigh(_where_supported(symmetric))
    return values.to(symmetric.device), vectors.to(symmetric.device)


def orthonormal_columns(matrix: Tensor) -> Tensor:
    """Q of the QR decomposition."""
    return torch.linalg.qr(_where_supported(matrix)).Q.to(matrix.device)


def _where_supported(matrix: Tensor) -> Tensor:
    return matrix if matrix.is_cuda else matrix.cpu()
