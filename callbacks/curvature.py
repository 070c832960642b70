"""Hessian eigenvalues during training."""

import copy
from collections.abc import Sequence
from itertools import islice
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from callbacks.instrument import Instrument
from datamodules.batching import WindowDataModule
from datamodules.errors import InputError, require_at_least, setting
from modules.curvature import Curvature, CurvatureEstimator, CurvatureTracker, LossFunction
from modules.curvature.memory import Memory
from modules.isolation import undisturbed
from modules.lightning_internals import before_batch_transfer, validation_loader
from modules.training.loss import LossModule


class HessianMonitor(Instrument):
    """Logs the ends of the loss's Hessian spectrum under `curvature/`, for any LightningModule.

    Args:
        every_n_steps: Optimiser steps between measurements. 0 for none.
        loss: `loss(module, batch)` gives the mean loss. By default, that of a glassfit module.
        batches: How many to fix from the validation data. In Python, also a list of batches, the same on
            all ranks, which share them out.
        batch_size: Examples in each, from a glassfit data module. It is apart from training's, so that the results do
            not depend on the number of devices.
        time_budget: In place of `every_n_steps`, the share of the time to spend measuring, such as 0.05.
        prefix: Another start for the keys, so that two can run together.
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
        **kwargs: Any,
    ) -> None:
        super().__init__(every_n_steps, time_budget, prefix)
        require_at_least(1, self.name, batches=batches if isinstance(batches, int) else len(batches))
        require_at_least(1, self.name, batch_size=batch_size)
        if isinstance(loss, nn.Module):
            raise InputError("The loss takes the module and a batch, as in lambda m, b: criterion(m(b[0]), b[1]).")
        self.batches = batches
        self.batch_size = batch_size
        self.tracker = CurvatureTracker(loss or contract_loss, CurvatureEstimator(**kwargs))
        self._fixed: Sequence[Any] = []

    @property
    def memory(self) -> Memory:
        """What a measurement needs, once training has started."""
        return self.tracker.memory

    @property
    def latest(self) -> Curvature | None:
        """The last measurement, unless that failed."""
        return self.tracker.latest

    def prepare(self, trainer: Trainer, module: LightningModule) -> None:
        self._fixed = self._fix_batches(trainer, self.batches) if isinstance(self.batches, int) else self.batches
        # The gradients and two moments are yet to be allocated.
        reserved = 3 * sum(weight.nbytes for weight in module.parameters() if weight.requires_grad)
        self.tracker.prepare(module, self._local_batches(trainer, module), trainer.num_devices, reserved)

    def measure(self, trainer: Trainer, module: LightningModule) -> dict[str, float]:
        step = trainer.global_step
        try:
            curvature = self.tracker.measure(module, self._local_batches(trainer, module), seed=step)
        except FloatingPointError as error:
            rank_zero_warn(f"No curvature is logged at step {step}: {error}.")
            return {"curvature/converged": 0.0}
        if not curvature.eigenpairs.converged and self.tracker.estimator.estimator == "lanczos":
            rank_zero_warn(
                f"The curvature at step {step} has not converged: its residual is {curvature.eigenpairs.residual:.2g}"
                f". Raise {setting('curvature.max_products')} or {setting('curvature.tolerance')}."
            )
        return curvature.results()

    def forget_latest(self) -> None:
        self.tracker.latest = None

    def _local_batches(self, trainer: Trainer, module: LightningModule) -> list[Any]:
        """Return this rank's part of the fixed batches, on its device."""
        with undisturbed(module):
            batches = module.loss_batches(self._fixed) if isinstance(module, LossModule) else self._fixed
            return [
                trainer.strategy.batch_to_device(before_batch_transfer(module, copy.deepcopy(batch)))
                for batch in islice(batches, trainer.global_rank, None, trainer.world_size)
            ]

    def _fix_batches(self, trainer: Trainer, count: int) -> list[Any]:
        if isinstance(data := getattr(trainer, "datamodule", None), WindowDataModule):
            return data.loss_batches(count, self.batch_size)
        loader = validation_loader(trainer)
        if isinstance(loader, list | tuple | dict):
            inner = list(loader.values() if isinstance(loader, dict) else loader)
            loader = inner[0] if inner and isinstance(inner[0], DataLoader) else loader
        if isinstance(getattr(loader, "sampler", None), DistributedSampler):  # all ranks must see the same batches
            loader = DataLoader(loader.dataset, loader.batch_size, collate_fn=loader.collate_fn)
        # A loader's own generator may be training's too, and its persistent workers are seeded as they start.
        generator = getattr(loader, "generator", None)
        state = generator.get_state() if generator else None
        batches = list(islice(copy.copy(loader), count))
        if generator:
            generator.set_state(state)
        if not batches:
            raise InputError("There is no validation data to measure curvature on. Give HessianMonitor batches=[...].")
        return batches


def contract_loss(module: Any, batch: Any) -> Any:
    """Return a glassfit module's own loss on a batch. Any other module is refused, and needs a loss of its own."""
    if not isinstance(module, LossModule):
        raise InputError("Give HessianMonitor a loss, as in loss=lambda module, batch: F.mse_loss(...).")
    return module.loss(batch)
