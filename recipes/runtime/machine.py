"""A description of this machine's packages and hardware, for `run.json`."""

import os
import platform
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import torch

_PACKAGES = (
    "glassfit", "torch", "lightning", "transformers", "tokenizers", "peft", "scikit-learn", "bitsandbytes", "deepspeed",
)  # fmt: skip


def describe_machine() -> dict[str, Any]:
    """Return the versions of the main packages, and the hardware."""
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
        "gpus": [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())],
    }
    return {"packages": packages, "hardware": hardware}
