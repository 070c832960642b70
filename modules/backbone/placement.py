"""The one place that chooses a model's device and precision, with or without a trainer."""

from dataclasses import dataclass
from typing import Any, Literal

import torch

DType = Literal["float32", "bfloat16"]
_WEIGHT_DTYPES = {"bf16-mixed": torch.bfloat16, "bf16-true": torch.bfloat16, "64-true": torch.float64}


@dataclass
class Placement:
    """The device and the precision of a model that runs outside a trainer.

    Args:
        dtype: The weights' precision. By default bfloat16 on a GPU that has it, and otherwise float32.
        device: Where the model runs. By default the first GPU, if there is one.
    """

    dtype: DType | None = None
    device: str | None = None

    @property
    def torch_device(self) -> torch.device:
        return torch.device(self.device or ("cuda" if uses_gpu() else "cpu"))

    @property
    def torch_dtype(self) -> torch.dtype:
        if self.dtype:
            return torch.bfloat16 if self.dtype == "bfloat16" else torch.float32
        return torch.bfloat16 if self.torch_device.type == "cuda" and gpu_has_bf16() else torch.float32

    def autocast(self) -> torch.autocast:
        """Return a context that acts as a trainer's `bf16-mixed` if the weights are in bfloat16, and else is off."""
        return torch.autocast(self.torch_device.type, torch.bfloat16, enabled=self.torch_dtype == torch.bfloat16)


def uses_gpu(accelerator: Any = "auto") -> bool:
    """Return whether a trainer with this `accelerator` runs on a CUDA GPU."""
    return accelerator != "cpu" and torch.cuda.is_available()


def gpu_has_bf16() -> bool:
    """Return whether there is a GPU that computes in bfloat16 without emulating it."""
    return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)


def default_precision(accelerator: Any, cpu_bf16: bool) -> str:
    """Return the trainer's precision for this machine: `bf16-mixed` where the hardware has it, or else `32-true`.

    A CPU gets bf16 only if `cpu_bf16` asks for it.
    """
    has_bf16 = gpu_has_bf16() if uses_gpu(accelerator) else cpu_bf16 and torch.cpu._is_avx512_bf16_supported()
    return "bf16-mixed" if has_bf16 else "32-true"


def weight_dtype(precision: str) -> torch.dtype:
    """Return the dtype for frozen weights under a trainer's precision, so that autocast has nothing to convert."""
    return _WEIGHT_DTYPES.get(precision, torch.float32)
