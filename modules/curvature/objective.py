"""A loss over fixed batches, as a function of the measured weights."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn

from datamodules import InputError
from modules.curvature.space import Space, own_dot
from modules.lightning_internals import infer_batch_size
from modules.loss import Loss
from modules.ranks import failing_together, gather_slices, rank_and_count, sum_over_ranks

LossFunction = Callable[[Any, Any], Tensor | Loss]  # (module, batch) to a mean, or to a sum and a count


@dataclass(frozen=True)
class Gradient:
    """The gradient g of the mean loss, and what the batches tell of its noise."""

    vector: Tensor
    loss: float
    count: float  # Σ n_b, the batches' counts
    squares: float  # Σ n_b ‖g_b‖², with g_b the gradient of a batch's own mean loss


@dataclass
class Objective:
    """The mean loss Σ_b total_b / Σ_b count_b. A loss that is a mean counts as its batch's size.

    All ranks must make the same calls, and get the same results.

    Attributes:
        module: Under `stand_ins`.
        loss_function: Gives the loss on a batch.
        leaves: The weights to differentiate by.
        space: The layout of vectors over those weights.
        batches: The same on all ranks.
        bf16: Whether to compute under autocast.
        in_step: Whether every rank runs every batch. Otherwise they share them out.
        sliced: Whether the leaves are this rank's slices of the weights. That needs `in_step`.
    """

    module: nn.Module
    loss_function: LossFunction
    leaves: Sequence[Tensor]
    space: Space
    batches: Sequence[Any]
    bf16: bool = False
    in_step: bool = False
    sliced: bool = False

    @property
    def device(self) -> torch.device:
        return self.leaves[0].device

    @property
    def own_batches(self) -> range:
        """The indices of the batches that this rank runs, which may be none."""
        rank, ranks = (0, 1) if self.in_step else rank_and_count()
        return range(rank, len(self.batches), ranks)

    def loss(self, index: int) -> Loss:
        """Return the loss on one batch. A loss that draws noise draws the same each time."""
        batch = apply_to_collection(self.batches[index], Tensor, self._cast, allow_frozen=True)
        (torch.cuda if self.device.type == "cuda" else torch.default_generator).manual_seed(index)
        # Inside another autocast context, cached casts of the weights would outlast a shift.
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16, cache_enabled=False):
            loss = self.loss_function(self.module, batch)
        if isinstance(loss, Loss):
            if not loss.count:
                raise InputError(f"The curvature's batch {index + 1} has nothing to train on. Leave it out.")
            return loss
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise InputError(
                "The curvature's loss(module, batch) must return the mean loss, as a tensor of one number."
            )
        size = infer_batch_size(batch)
        return Loss(loss * size, size)

    def differentiate(self, index: int, create_graph: bool = False) -> tuple[Loss, Sequence[Tensor | None]]:
        """Return one batch's loss, and the gradient of its total by each leaf."""
        loss = self.loss(index)
        if not loss.total.requires_grad:
            raise InputError("The curvature's loss does not depend on the measured parameters. Is it detached?")
        return loss, torch.autograd.grad(loss.total, self.leaves, create_graph=create_graph, allow_unused=True)

    @torch.no_grad()
    def mean_loss(self) -> float:
        with failing_together():
            losses = [self.loss(index) for index in self.own_batches]
        total, count = self.pool(sum(float(loss.total) for loss in losses), sum(loss.count for loss in losses))
        return total / count

    def gradient(self) -> Gradient:
        total = count = squares = 0.0
        with failing_together():
            summed = self.zeros()
            for index in self.own_batches:
                loss, parts = self.differentiate(index)
                self.accumulate(summed, parts)
                flat_parts = (part.flatten().to(summed.dtype) for part in parts if part is not None)
                squares += sum(float(own_dot(part, part)) for part in flat_parts) / loss.count
                total += loss.total.item()
                count += loss.count
        if self.sliced:
            squares = float(sum_over_ranks(torch.tensor(squares, dtype=torch.float64)))
        total, count, squares = self.pool(total, count, squares)
        return Gradient(self.pool_vector(summed).div_(count), total / count, count, squares)

    @contextmanager
    def shifted(self, shift: Tensor, scale: float = 1.0) -> Iterator[None]:
        """Move the weights by `scale * shift` inside the context, without writing to their memory."""
        centres = [leaf.data for leaf in self.leaves]
        parts = self.for_leaves(shift)
        try:
            with failing_together():
                for leaf, centre, part in zip(self.leaves, centres, parts, strict=True):
                    leaf.data = centre.add(part.to(self.device), alpha=scale).to(centre.dtype)
            yield
        finally:
            for leaf, centre in zip(self.leaves, centres, strict=True):
                leaf.data = centre

    def depends_on(self, tensors: Collection[Tensor]) -> bool:
        """Return whether the loss on this rank's first batch depends on any of these tensors."""
        wanted = set(map(id, tensors))
        with torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0)):
            nodes = [node for index in self.own_batches[:1] for node in graph_nodes(self.loss(index).total)]
        return any(id(getattr(node, "variable", None)) in wanted for node in nodes)

    def whole_weight(self, place: int) -> Tensor:
        """Return the values of one measured weight, in its own shape."""
        values = self.leaves[place].detach()
        return gather_slices(values, self.space.shapes[place]) if self.sliced else values

    def for_leaves(self, vector: Tensor) -> list[Tensor]:
        """Return a vector's entries in the shape of each leaf."""
        return self._split(vector if self.sliced else self.space.gather(vector))

    def zeros(self) -> Tensor:
        """Return a flat tensor for `accumulate`, with an entry for each of the leaves'."""
        return torch.zeros(sum(leaf.numel() for leaf in self.leaves), dtype=self.space.dtype, device=self.device)

    def accumulate(self, summed: Tensor, parts: Sequence[Tensor | None]) -> None:
        for total, part in zip(self._split(summed), parts, strict=True):
            if part is not None:
                total.add_(part)

    def pool(self, *sums: float) -> list[float]:
        """Turn sums over this rank's batches into sums over all.

        Ranks in step take their mean, so that no rounding can make them decide differently on a further pass.
        """
        repeats = rank_and_count()[1] if self.in_step else 1
        return (sum_over_ranks(torch.tensor(sums, dtype=torch.float64)) / repeats).tolist()

    def pool_vector(self, summed: Tensor) -> Tensor:
        """Turn what `accumulate` has summed over this rank's batches into the vector of the sum over all."""
        if self.sliced:
            return summed.cpu()
        return self.space.keep(summed if self.in_step else sum_over_ranks(summed))

    def _split(self, flat: Tensor) -> list[Tensor]:
        parts = flat.split([leaf.numel() for leaf in self.leaves])
        return [part.view(leaf.shape) for part, leaf in zip(parts, self.leaves, strict=True)]

    def _cast(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.leaves[0].dtype) if tensor.is_floating_point() else tensor


def graph_nodes(output: Tensor) -> set[Any]:
    """Return every node of the autograd graph behind a tensor."""
    waiting: list[Any] = [output.grad_fn]
    seen = set()
    for node in waiting:
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]
    return seen
