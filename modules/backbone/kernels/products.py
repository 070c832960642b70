"""Float32 matrix products by oneDNN, on CPUs where PyTorch's own choice is slow.

PyTorch sends them to MKL, which on an AMD CPU with AVX-512 reaches half of oneDNN's rate.
"""

from functools import cache
from pathlib import Path

import torch
from torch import Tensor, nn

from modules.backbone.kernels.switch import fast_paths_enabled

MIN_MULTIPLICATIONS = 2**21  # in a smaller product, oneDNN's longer call costs more than it saves
_CPU_INFO = Path("/proc/cpuinfo")


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return what `torch.nn.functional.linear` does. `weight` may be a transposed view."""
    if not suits_onednn(inputs, weight):
        return nn.functional.linear(inputs, weight, bias)
    bias = None if bias is None else bias.contiguous()  # the kernel ignores its strides
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def suits_onednn(inputs: Tensor, weight: Tensor) -> bool:
    """Return whether oneDNN is faster for this product, and can take it: its kernel has no derivative."""
    if not (inputs.is_cpu and inputs.dtype == weight.dtype == torch.float32) or torch.is_grad_enabled():
        return False
    if torch.compiler.is_compiling() or not (weight.is_contiguous() or weight.T.is_contiguous()):
        return False
    is_large = inputs.numel() * len(weight) >= MIN_MULTIPLICATIONS
    return is_large and mkl_is_slow() and not torch.is_autocast_enabled("cpu") and fast_paths_enabled()


@cache
def mkl_is_slow() -> bool:
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return has_both and has_avx512 and _CPU_INFO.is_file() and "AuthenticAMD" in _CPU_INFO.read_text()
