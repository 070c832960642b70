"""Writing a run's `last.ckpt`, and opening a checkpoint safely."""

from pathlib import Path
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from datamodules import InputError
from recipes.runtime.metrics_log import MetricsLog
from recipes.runtime.run_folder import LAST_CHECKPOINT, RunFolder

EVERY_N_STEPS = 100


class LastCheckpoint(Checkpoint):
    """Saves after each epoch, every so many steps, and where `max_steps` or `max_time` cuts an epoch short."""

    def __init__(self, folder: RunFolder, metrics: MetricsLog) -> None:
        self.folder, self.metrics = RunFolder(folder.path / LAST_CHECKPOINT.parent), metrics

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, out: Any, batch: Any, index: int) -> None:
        # Lightning closes an epoch that was cut short as if it were whole, so the place in it is saved before that.
        stopping = trainer.should_stop or trainer.global_step == trainer.max_steps
        due = stopping or trainer.global_step % EVERY_N_STEPS == 0
        if due and not trainer.is_last_batch and (index + 1) % trainer.accumulate_grad_batches == 0:
            self._save(trainer)

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.is_last_batch:
            self._save(trainer)

    def _save(self, trainer: Trainer) -> None:
        if not trainer.is_global_zero:  # takes part, but writes nothing
            return trainer.save_checkpoint(self.folder.path / LAST_CHECKPOINT.name, weights_only=False)
        with self.folder.staged(LAST_CHECKPOINT.name) as path:
            trainer.save_checkpoint(path, weights_only=False)  # here this means: with the optimiser's state
        self.metrics.flush()


def peek_at_checkpoint(path: Path) -> dict[str, Any]:
    """Load a checkpoint's plain values, and of its tensors only the shapes."""
    if not path.is_file():
        raise InputError(f"There is no checkpoint at {path}. Check --ckpt_path.")
    try:
        return dict(torch.load(path, map_location="meta", weights_only=True))
    except Exception as error:  # unpickling fails in many ways
        raise InputError(f"{path} is damaged, or is not a checkpoint of tensors and plain values.") from error
