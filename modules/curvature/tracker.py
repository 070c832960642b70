"""Measuring one model's curvature again and again as its weights change, with no trainer."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from modules.curvature.hessian import LossFunction
from modules.curvature.measurement import Curvature, CurvatureEstimator
from modules.curvature.memory import Memory


class CurvatureTracker:
    """Measures the Hessian spectrum of a module's loss. Each measurement starts from the last one's eigenvectors.

    Args:
        loss: `loss(module, batch)` returns the mean loss on a batch, or a `Loss`.
        estimator: How to measure. By default, Lanczos finds the top two eigenvalues and the smallest.

    Attributes:
        memory: What a measurement needs, once `prepare` has run.
        latest: The last measurement, unless that failed.
    """

    def __init__(self, loss: LossFunction, estimator: CurvatureEstimator | None = None) -> None:
        self.loss = loss
        self.estimator = estimator or CurvatureEstimator()
        self.memory = Memory()
        self.latest: Curvature | None = None
        self._graphs_to_keep: int | None = None

    def prepare(self, module: nn.Module, batches: Sequence[Any], ranks_on_node: int = 1, reserved: int = 0) -> None:
        """Refuse a measurement that cannot fit beside `reserved` bytes, or a model whose products are wrong."""
        self.memory, self._graphs_to_keep = self.estimator.plan(module, self.loss, batches, ranks_on_node, reserved)
        self.latest = None

    def measure(self, module: nn.Module, batches: Sequence[Any], seed: int = 0) -> Curvature:
        """Measure on this rank's batches and those of the others, and leave the module as it was.

        The first call also prepares, unless that has been done. A product that is not finite raises
        `FloatingPointError`.
        """
        if self._graphs_to_keep is None:
            self.prepare(module, batches)
        guesses = self.latest.eigenpairs.vectors if self.latest else None
        self.latest = None
        with self.estimator.hessian(module, self.loss, batches, self._graphs_to_keep or 0) as hessian:
            self.latest = self.estimator.measure(hessian, guesses, seed)
        return self.latest
