"""How much memory this process may use."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil
import torch

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def host_limit() -> int:
    """Return the machine's memory in bytes, or less where a container or a Slurm job sets a limit."""
    settings = [path.read_text().strip() for path in _limit_files() if path.is_file()]
    limits = [int(setting) for setting in settings if setting != "max"]
    return min([psutil.virtual_memory().total, *limits])


def free_bytes(device: torch.device, ranks_on_node: int = 1) -> int:
    """Return the memory that this rank may still take on a device."""
    if device.type == "cuda":
        spare = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + spare
    within_limit = host_limit() // ranks_on_node - psutil.Process().memory_info().rss
    return max(0, min(psutil.virtual_memory().available // ranks_on_node, within_limit))


def total_bytes(device: torch.device, ranks_on_node: int) -> int:
    """Return all the memory that this rank has on a device."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return host_limit() // ranks_on_node


def _limit_files() -> Iterator[Path]:
    """Yield the memory limit files of this process's cgroup and of each above it.

    Slurm limits the job, which lies some levels above a task.
    """
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.is_file() else []:  # only Linux has cgroups
        _, controllers, group = line.split(":", 2)
        cgroup = PurePosixPath(group.lstrip("/"))
        for folder in (cgroup, *cgroup.parents):
            if not controllers:  # version 2
                yield CGROUPS / folder / "memory.max"
            elif "memory" in controllers.split(","):
                yield CGROUPS / "memory" / folder / "memory.limit_in_bytes"
