"""The precision that suits this machine, and a description of it for `run.json`."""

import os
import platform
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import torch

from modules.backbone.placement import gpu_has_bf16

_PACKAGES = (
    "glassfit", "torch", "lightning", "transformers", "tokenizers", "peft", "scikit-learn", "bitsandbytes", "deepspeed",
)  # fmt: skip


def fitting_precision(accelerator: Any, cpu_bf16: bool) -> str:
    if accelerator != "cpu" and torch.cuda.is_available():
        return "bf16-mixed" if gpu_has_bf16() else "32-true"
    return "bf16-mixed" if cpu_bf16 and torch.cpu._is_avx512_bf16_supported() else "32-true"


def describe_machine() -> dict[str, Any]:
    packages = {"python": platform.python_version()}
    for name in _PACKAGES:
        try:
            packages[name] = version(name)
        except PackageNotFoundError:
            continue
    hardware = {
        "platform": platform.platform(),
        "cpu": torch.backends.cpu.get_cpu_capability(),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "gpus": [torch.cuda.get_device_name(n) for n in range(torch.cuda.device_count())],
    }
    return {"packages": packages, "hardware": hardware}
