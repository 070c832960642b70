"""Lightning's trainer as the host of an instrument."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import islice
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.trainer.states import RunningStage, TrainerFn
from torch.utils.data import DataLoader, DistributedSampler

from callbacks.host import FixedBatches, Host
from datamodules.batching import WindowDataModule
from datamodules.errors import InputError
from datamodules.probing import ProbeSet
from modules.curvature import LossFunction
from modules.isolation import undisturbed
from modules.lightning_internals import before_batch_transfer, validation_loader
from modules.loss import Loss
from modules.training.loss import LossModule


class LightningHost(Host):
    """A Lightning trainer and its module, at the present step."""

    module: LightningModule

    def __init__(self, trainer: Trainer, module: LightningModule) -> None:
        self.trainer = trainer
        self.module = module
        self.step = trainer.global_step
        self.is_training = trainer.state.fn == TrainerFn.FITTING
        self.device = trainer.strategy.root_device
        self.ranks_on_node = trainer.num_devices
        self.optimizers = trainer.optimizers if self.is_training else []
        self.max_grad_norm = None if trainer.gradient_clip_algorithm == "value" else trainer.gradient_clip_val
        self._data = getattr(trainer, "datamodule", None)
        self.tokenizer = getattr(self._data, "tokenizer", None)

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """Put the trainer into its validation stage, since modules ask it whether to augment their data."""
        state = self.trainer.state
        stage = state.stage
        state.stage = RunningStage.VALIDATING
        try:
            with torch.inference_mode(False):
                yield
        finally:
            state.stage = stage

    def precision(self) -> AbstractContextManager[Any]:
        return self.trainer.precision_plugin.forward_context()

    def own_loss(self) -> LossFunction:
        if not isinstance(self.module, LossModule):
            raise InputError("Give HessianMonitor a loss, as in loss=lambda module, batch: F.mse_loss(...).")
        return contract_loss

    def fix_batches(self, count: int, size: int) -> FixedBatches:
        if isinstance(self._data, WindowDataModule):
            data = self._data
            return FixedBatches(data.loss_batches(count, size), min(count * size, len(data.loss_examples()[0])))
        return FixedBatches(_first_batches(validation_loader(self.trainer), count))

    def read_batches(self, path: str, count: int, size: int) -> Sequence[Any]:
        if isinstance(self._data, WindowDataModule):
            return self._data.validating_on(path).loss_batches(count, size)
        return super().read_batches(path, count, size)

    def place(self, batches: Sequence[Any]) -> list[Any]:
        module = self.module
        with undisturbed(module):
            ready = module.loss_batches(batches) if isinstance(module, LossModule) else batches
            copies = (before_batch_transfer(module, copy.deepcopy(batch)) for batch in ready)
            return [self.trainer.strategy.batch_to_device(batch) for batch in copies]

    def log(self, metrics: dict[str, float], headline: dict[str, float]) -> None:
        trainer = self.trainer
        if not self.is_training:  # so that `validate` returns and prints them
            self.module.log_dict(metrics, sync_dist=True, reduce_fx="max")
            return
        trainer.callback_metrics.update({name: torch.tensor(value) for name, value in metrics.items()})
        trainer.progress_bar_metrics.update(headline)
        for logger in trainer.loggers:
            logger.log_metrics(metrics, step=self.step)

    def probe_set(self) -> ProbeSet | None:
        owners: list[Any] = [self._data, self.module]
        return next((owner.probe_set() for owner in owners if hasattr(owner, "probe_set")), None)


def contract_loss(module: LossModule, batch: Any) -> Loss:
    """Return a glassfit module's own loss on a batch."""
    return module.loss(batch)


def _first_batches(loader: Any, count: int) -> list[Any]:
    """Return the first batches of a loader, or of the first of several, without moving it on."""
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
