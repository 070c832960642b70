"""What a measurement needs in memory, and what there is."""

from collections.abc import Collection
from dataclasses import astuple, dataclass

import torch
from torch import Tensor, nn

from modules.curvature.lazy import WIDENED_AT_ONCE, LazyWeight
from modules.curvature.objective import Objective
from modules.curvature.stand_ins import is_narrow, stays_sharded
from modules.ranks import count_parameters, is_sharded, rank_and_count

WORKING_VECTORS = 6  # the vector, its scaled copy, one batch's product, their sum, the gradient and the preconditioner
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
        parts = {"copies of weights": self.copy, "vectors": self.vectors + self.basis, "a batch": self.graph}
        listed = ", ".join(f"{in_units(size)} for {part}" for part, size in parts.items() if size)
        return f"{in_units(self.total)} ({listed})"


def in_units(size: float) -> str:
    """Write a number of bytes in MB or GB."""
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.3g} MB"


def copied_bytes(module: nn.Module, measured: Collection[Tensor], widen: bool) -> int:
    """Return the bytes of weights that a measurement copies: the measured ones, and one layer at a time of the rest."""
    slices = rank_and_count()[1] if stays_sharded(module, measured) else 1
    total = 0
    for weight in measured:
        if widen and is_narrow(weight):
            total += 4 * count_parameters(weight) // slices
        elif is_sharded(weight):
            total += weight.itemsize * count_parameters(weight) // slices
    return total + max(_passing_bytes(weight, widen, slices > 1) for weight in module.parameters())


def _passing_bytes(weight: Tensor, widen: bool, sliced: bool) -> int:
    """Return what one weight takes while an operation reads it."""
    count = count_parameters(weight)
    if sliced:
        return 3 * 4 * count  # the weight, the vector's part and their gradient
    if hasattr(weight, "quant_state"):
        return 2 * 4 * weight.nbytes  # a byte has two numbers
    return is_sharded(weight) * weight.itemsize * count + (widen and is_narrow(weight)) * 4 * min(
        count, WIDENED_AT_ONCE
    )


def saved_bytes(objective: Objective, index: int) -> int:
    """Return the bytes that a batch's forward pass would save, from one that counts them and saves nothing."""

    def address(tensor: Tensor) -> int:
        return 0 if isinstance(tensor, LazyWeight) else tensor.untyped_storage().data_ptr()

    held = {0, *map(address, [*objective.module.parameters(), *objective.leaves])}
    saved = []

    def count(tensor: Tensor) -> None:
        saved.append(0 if address(tensor) in held else tensor.nbytes)

    with torch.autograd.graph.saved_tensors_hooks(count, lambda _: torch.empty(0)):
        objective.loss(index)
    return sum(saved)
