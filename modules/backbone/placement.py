"""Where, and at what precision, a model runs when no trainer decides."""

from dataclasses import dataclass
from typing import Literal

import torch


@dataclass
class Placement:
    """Where a model runs.

    Args:
        dtype: By default bfloat16 on a GPU that has it, and otherwise float32.
        device: By default the first GPU, if there is one.
    """

    dtype: Literal["float32", "bfloat16"] | None = None
    device: str | None = None

    @property
    def torch_device(self) -> torch.device:
        return torch.device(self.device or ("cuda" if torch.cuda.is_available() else "cpu"))

    @property
    def torch_dtype(self) -> torch.dtype:
        fitting = self.torch_device.type == "cuda" and gpu_has_bf16()
        return torch.bfloat16 if self.dtype == "bfloat16" or (fitting and not self.dtype) else torch.float32


def gpu_has_bf16() -> bool:
    return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
