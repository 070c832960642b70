"""What a measurement needs in memory, and what there is."""

from dataclasses import astuple, dataclass

import psutil
import torch
from torch import Tensor, nn

from modules.curvature.hessian import Hessian
from modules.memory_limits import host_limit
from modules.ranks import is_sharded, whole_shape

WORKING_VECTORS = 4  # the vector, the gradient or one batch's product, their sum, and a start
GRAPH_GROWTH = 3  # a gradient's graph and a pass back through it, over what the forward pass saves


@dataclass(frozen=True)
class Memory:
    """The bytes that a curvature measurement needs on each rank, on top of what training holds."""

    copy: int = 0  # weights gathered or widened
    vectors: int = 0
    basis: int = 0  # on the host
    graph: int = 0  # the largest batch's

    @property
    def total(self) -> int:
        return sum(astuple(self))

    def on(self, device: torch.device) -> int:
        return self.total - (0 if device.type == "cpu" else self.basis)

    def __str__(self) -> str:
        parts = {"a copy of the weights": self.copy, "vectors": self.vectors + self.basis, "a batch": self.graph}
        listed = ", ".join(f"{in_units(size)} for {part}" for part, size in parts.items() if size)
        return f"{in_units(self.total)} ({listed})"


def in_units(size: float) -> str:
    """Write a number of bytes in MB or GB."""
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.3g} MB"


def count_parameters(weight: Tensor) -> int:
    """Return the number of elements in a weight, also while ZeRO-3 has sharded it."""
    return whole_shape(weight).numel()


def copied_bytes(module: nn.Module, widen: bool) -> int:
    """Return the bytes that a measurement copies: weights that are widened to float32, or gathered from ZeRO-3."""
    total = 0
    for weight in module.parameters():
        if widen and weight.is_floating_point() and weight.itemsize < 4:
            total += 4 * count_parameters(weight)
        elif is_sharded(weight):
            total += weight.itemsize * count_parameters(weight)
    return total


def graph_bytes(hessian: Hessian, index: int) -> int:
    """Estimate the bytes of a batch's graph, from a forward pass that counts what it would save and saves nothing."""
    weights = list(hessian.module.parameters())
    held = {weight.untyped_storage().data_ptr() for weight in weights}
    saved = []

    def count(tensor: Tensor) -> None:
        saved.append(0 if tensor.untyped_storage().data_ptr() in held else tensor.nbytes)

    with torch.autograd.graph.saved_tensors_hooks(count, lambda _: torch.empty(0)):
        hessian.loss(index)
    # The graph of a gradient holds each 4-bit matrix unpacked. A byte has two numbers.
    unpacked = sum(weight.nbytes for weight in weights if not weight.is_floating_point()) * (4 if hessian.bf16 else 8)
    return GRAPH_GROWTH * sum(saved) + unpacked


def free_bytes(device: torch.device, ranks_on_node: int) -> int:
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
