"""A loss as a sum and a count, which is what training and the curvature instruments both take."""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from torchmetrics import Metric

from modules.ranks import gather_tensor


@dataclass(frozen=True)
class Loss:
    """The loss on one batch, as a sum and a count.

    Attributes:
        total: The sum over the batch's tokens, pairs or whatever else is counted.
        count: How many of those there are.
        metrics: Other sums over the same things, which are logged as means.
        by_example: [examples], each one's part of the total, for comparing runs row by row.
    """

    total: Tensor
    count: int
    metrics: dict[str, Tensor] = field(default_factory=dict)
    by_example: Tensor | None = None

    @property
    def mean(self) -> Tensor:
        return self.total / self.count


class LossSums(Metric):
    """Adds up a loss's total, its count and the number of examples over batches and ranks, in float64 on the host."""

    full_state_update = False
    sums: Tensor

    def __init__(self) -> None:
        super().__init__(dist_sync_fn=gather_tensor, compute_with_cache=False)
        self.add_state("sums", torch.zeros(3, dtype=torch.float64, device="cpu"), dist_reduce_fx="sum")

    def update(self, loss: Loss, examples: int) -> None:
        """Add a batch. One of no examples is a filler, and adds nothing."""
        if examples:
            self.sums = self.sums + self.sums.new_tensor([loss.total.item(), loss.count, examples])

    def compute(self) -> list[float]:
        """Return the total, the count and the number of examples. All ranks must call this together."""
        return self.sums.tolist()
