"""The loss's curvature during training, and what it says of the learning rate."""

from collections.abc import Sequence
from typing import Any

from lightning.pytorch.utilities import rank_zero_warn

from callbacks.host import FixedBatches, Host
from callbacks.instrument import Instrument
from datamodules.errors import require_at_least
from modules.curvature import Curvature, CurvatureEstimator, CurvatureTracker, LossFunction, Sample
from modules.curvature.memory import Memory
from modules.curvature.tracker import require_loss_function

_HEADLINE = ("lambda_max", "edge", "critical_lr")


class HessianMonitor(Instrument):
    """Logs the ends of the Hessian's spectrum, the edge of stability and the critical learning rate.

    The keys are under `curvature/`. It watches any LightningModule, or with `TransformersCallback` any model.

    Args:
        every_n_steps: Optimiser steps between measurements. 0 for none.
        loss: `loss(module, batch)` gives the mean loss. By default, that of a glassfit module or of a transformers
            trainer.
        batches: How many to fix from the validation data. In Python, also a list of batches, the same on
            all ranks, which share them out.
        batch_size: Examples in each, from a glassfit data module or a transformers trainer. It is apart from
            training's, so that the results do not depend on the number of devices.
        time_budget: In place of `every_n_steps`, the share of the time to spend measuring, such as 0.05.
        prefix: Another start for the keys, so that two can run together.
        preconditioned: Under SGD and Adam, also find the top eigenvalue as the optimiser sees it, by a second search.
        reference_path: A file of other rows in the data's format, for the learning rate at which the next update
            would raise their loss.
        reference: In Python, a list of such batches.
    """

    name = "curvature"

    def __init__(
        self,
        every_n_steps: int = 100,
        loss: LossFunction | None = None,
        batches: int | Sequence[Any] = 2,
        batch_size: int = 4,
        time_budget: float | None = None,
        prefix: str | None = None,
        preconditioned: bool = True,
        reference_path: str | None = None,
        reference: Sequence[Any] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(every_n_steps, time_budget, prefix)
        self.batch_count = batches if isinstance(batches, int) else len(batches)
        require_at_least(1, self.name, batches=self.batch_count, batch_size=batch_size)
        require_loss_function(loss)
        self.loss = loss
        self.batches = batches
        self.batch_size = batch_size
        self.preconditioned = preconditioned
        self.reference_path = reference_path
        self.reference = reference
        self.estimator = CurvatureEstimator(**kwargs)
        self._tracker: CurvatureTracker | None = None
        self._fixed = FixedBatches()

    @property
    def memory(self) -> Memory:
        """What a measurement needs, once training has started."""
        return self._tracker.memory if self._tracker else Memory()

    @property
    def latest(self) -> Curvature | None:
        """The Hessian's spectrum at the last measurement, unless that failed."""
        return self._tracker.latest if self._tracker else None

    def prepare(self, host: Host) -> None:
        self._tracker = CurvatureTracker(self.loss or host.own_loss(), self.estimator, self.preconditioned)
        if isinstance(self.batches, int):
            self._fixed = host.fix_batches(self.batches, self.batch_size)
        else:
            self._fixed = FixedBatches(self.batches)
        if self.reference_path:
            self.reference = host.read_batches(self.reference_path, self.batch_count, self.batch_size)
        elif self.reference:
            self._tracker.check_reference(host.module, host.place(self.reference))
        trained_bytes = sum(weight.nbytes for weight in host.module.parameters() if weight.requires_grad)
        reserved = 3 * trained_bytes * host.is_training  # the gradients and two moments are yet to be allocated
        self._tracker.prepare(host.module, host.place(self._fixed.batches), host.ranks_on_node, reserved)

    def measure(self, host: Host) -> dict[str, float]:
        assert self._tracker, "it has been prepared"
        reference = host.place(self.reference) if self.reference else ()
        sample = Sample(host.place(self._fixed.batches), reference, self._fixed.examples)
        try:
            return self._tracker.measure(host.module, sample, host.optimizers, host.max_grad_norm, seed=host.step)
        except FloatingPointError as error:
            rank_zero_warn(f"No curvature is logged at step {host.step}: {error}.")
            return {"curvature/converged": 0.0}

    def headline(self, metrics: dict[str, float]) -> dict[str, float]:
        return {name: metrics[key] for name in _HEADLINE if (key := f"curvature/{name}") in metrics}

    def forget_latest(self) -> None:
        if self._tracker:
            self._tracker.latest = None
