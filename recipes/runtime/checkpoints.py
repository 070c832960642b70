"""When a run saves `last.ckpt` and `best.ckpt`, when it stops early, and opening a checkpoint safely."""

import math
import os
import shutil
import signal
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal
from zipfile import BadZipFile, ZipFile

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins import TorchCheckpointIO

from datamodules.errors import InputError, require_at_least
from modules.lightning_internals import (
    flush_train_step_metrics,
    is_accumulating,
    set_logging_step,
    validates_by_clock,
    validation_is_due,
)
from modules.ranks import on_any_rank
from recipes.runtime.ending import Ending
from recipes.runtime.metrics_log import MetricsLog
from recipes.runtime.provenance import Provenance
from recipes.runtime.run_folder import CHECKPOINTS, RunFolder
from recipes.runtime.scaling import require_shared_folder


@dataclass
class CheckpointOptions:
    """When a run saves checkpoints, when it stops early, and which weights it exports.

    Args:
        every_n_steps: Optimiser steps between saves, besides those after each epoch and on SIGTERM. 0 for none.
        export: The weights to test and export. `best` has the lowest validation loss.
        patience: Stop after this many validations in a row with no lower loss.
        keep: Also keep this many of the latest saves, as step-<n>.ckpt.
    """

    every_n_steps: int = 100
    export: Literal["last", "best"] = "last"
    patience: int | None = None
    keep: int = 0


class Terminated(Exception):
    """Training has saved and stopped on SIGTERM or Ctrl-C. All ranks raise this together."""

    def __init__(self, step: int, folder: RunFolder, cause: signal.Signals) -> None:
        super().__init__(
            f"Saved step {step} on {cause.name}. Resume with: fit --run_dir {folder.path} --ckpt_path last"
        )
        self.status = 128 + cause


class StraightToDisk(TorchCheckpointIO):
    """Writes a checkpoint straight to its file. Lightning's writer would copy it in memory and to a temporary file."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with Path(path).open("wb") as file:
            torch.save(checkpoint, file)
            file.flush()
            os.fsync(file.fileno())


class Checkpoints(Checkpoint):
    """Saves only between optimiser steps, and after any validation that is due, so that resuming is exact."""

    def __init__(self, folder: RunFolder, metrics: MetricsLog, options: CheckpointOptions) -> None:
        require_at_least(0, "checkpoint", every_n_steps=options.every_n_steps, keep=options.keep)
        require_at_least(1, "checkpoint", patience=1 if options.patience is None else options.patience)
        self.folder = folder
        self.metrics = metrics
        self.options = options
        self.provenance = Provenance()  # the run's, once its data has been read
        self.saved_step: int | None = None  # that of last.ckpt
        self.validation_owed = False  # whether last.ckpt was saved before the validation that ends the run
        self.best_step: int | None = None
        self.best_loss = math.inf
        self.waited = 0
        self.ending = Ending()  # a callback too, which runs before this one
        self._signalled = False
        self._signal = signal.SIGTERM

    @property
    def out_of_patience(self) -> bool:
        return self.waited >= (self.options.patience or math.inf)

    @property
    def exports_best(self) -> bool:
        return self.options.export == "best" and self.best_step is not None

    def check_options(self, trainer: Any) -> None:
        watching = self.options.export == "best" or self.options.patience
        if watching and not (trainer.limit_val_batches and self in trainer.checkpoint_callbacks):
            raise InputError("--checkpoint.patience and --checkpoint.export best need validation data and checkpoints.")
        if validates_by_clock(trainer) and trainer.world_size > 1:
            raise InputError("Ranks' clocks differ. Give --trainer.val_check_interval in batches, not as a time.")

    def describe_ending(self, trainer: Trainer) -> str:
        step = trainer.global_step
        stale = f"{self.waited} validation{'s' * (self.waited != 1)} with no lower loss"
        stopped = f"Stopped early at step {step}, after {stale}. " if self.out_of_patience else ""
        best = f"The export and its scores are from step {self.best_step} of {step}, the best on validation."
        return (stopped + (best if self.exports_best else "")).strip()

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        if self.options.export == "best":  # every rank reads that checkpoint once training has ended
            require_shared_folder(trainer, self.folder.path, "--checkpoint.export best")

    def on_sanity_check_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._listen(trainer)

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._listen(trainer)
        trainer.should_stop |= self.out_of_patience

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, batch: Any, index: int) -> None:
        # This is the step under which metrics are logged. Lightning restores it one short from a checkpoint saved after
        # validation.
        set_logging_step(trainer, trainer.global_step)

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, out: Any, batch: Any, index: int) -> None:
        if not validation_is_due(trainer):
            self._save_if_due(trainer)

    def on_validation_start(self, trainer: Trainer, module: LightningModule) -> None:
        """Save before the run's last validation, which may fail and must not take the training with it."""
        if trainer.state.fn == "fit" and not trainer.sanity_checking and self.ending.wanted:
            self.validation_owed = True
            self._save(trainer, "last")
        elif self.validation_owed:  # it is logged at the step at which it would have been
            set_logging_step(trainer, trainer.global_step - 1)

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.sanity_checking or not (trainer.state.fn == "fit" or self.validation_owed):
            return
        self.validation_owed = False
        loss = float(trainer.callback_metrics["val/loss"])
        self.waited += 1
        if loss < self.best_loss:
            self.best_loss = loss
            self.best_step = trainer.global_step
            self.waited = 0
            if self.options.export == "best" or self.options.patience:
                self._save(trainer, "best")
        if trainer.state.fn == "fit":
            self.ending.stop_between_steps(trainer, self.out_of_patience)
            self._save_if_due(trainer)

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.is_last_batch:
            self._save(trainer, "last")
            if on_any_rank(self._signalled, module.device):
                raise Terminated(trainer.global_step, self.folder, self._signal)

    def state_dict(self) -> dict[str, Any]:
        return {
            "best_loss": self.best_loss,
            "best_step": self.best_step,
            "waited": self.waited,
            "validation_owed": self.validation_owed,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.validation_owed = state.get("validation_owed", False)
        if self.folder.checkpoint("best").is_file():  # or this is another folder, which must find its own best
            self.best_loss = state["best_loss"]
            self.best_step = state["best_step"]
            self.waited = state["waited"]

    def on_save_checkpoint(self, trainer: Any, module: LightningModule, checkpoint: dict[str, Any]) -> None:
        accumulation = trainer.accumulate_grad_batches
        size = trainer.datamodule.batch_size * accumulation * trainer.world_size
        checkpoint["window"] = {"size": size, "accumulation": accumulation}
        checkpoint["data"] = sorted(trainer.datamodule.digests().values())
        checkpoint["provenance"] = self.provenance.to_checkpoint()

    def on_load_checkpoint(self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """Correct Lightning's count of micro-batches, since a global batch may now hold more or fewer."""
        if trainer.state.fn != "fit":
            return
        progress = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]
        for counts in (progress["total"], progress["current"]):
            shift = counts["ready"] // checkpoint["window"]["accumulation"] * trainer.accumulate_grad_batches
            shift -= counts["ready"]
            counts.update({name: count + shift for name, count in counts.items()})

    def _listen(self, trainer: Trainer) -> None:
        def note(number: int, _: Any) -> None:
            self._signalled = True
            self._signal = signal.Signals(number)
            if number == signal.SIGINT:
                signal.signal(number, signal.default_int_handler)
            if number == signal.SIGINT and trainer.is_global_zero:  # `print` may be what was interrupted
                os.write(2, b"\nSaving after this step. Ctrl-C again ends at once.\n")

        # Lightning's handlers stop each rank where it is, in mid-step. It puts back the originals when it ends.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, note)

    def _save_if_due(self, trainer: Trainer) -> None:
        if trainer.is_last_batch or is_accumulating(trainer):
            return
        terminated = on_any_rank(self._signalled, trainer.strategy.root_device)
        # Lightning closes an epoch that was cut short as if it were whole, so the place in it is saved before that.
        every = self.options.every_n_steps
        if terminated or trainer.should_stop or (every and trainer.global_step % every == 0):
            if trainer.training:  # Lightning would log this step only after the save
                flush_train_step_metrics(trainer)
            self._save(trainer, "last")
        if terminated:
            raise Terminated(trainer.global_step, self.folder, self._signal)

    def _save(self, trainer: Trainer, which: str) -> None:
        path = self.folder.checkpoint(which)
        weights_only = which == "best"
        if not trainer.is_global_zero:  # takes part, but writes nothing
            return trainer.save_checkpoint(path, weights_only)
        with RunFolder(self.folder.path / CHECKPOINTS).staged(path.name) as partial:
            trainer.save_checkpoint(partial, weights_only)
            self.metrics.flush()  # first, so that no step before the checkpoint is ever missing
        if which == "last":
            self.saved_step = trainer.global_step
        if which == "last" and self.options.keep:
            self._keep_by_step(path, trainer.global_step)

    def _keep_by_step(self, last: Path, step: int) -> None:
        with RunFolder(last.parent).staged(f"step-{step}.ckpt") as partial:
            shutil.copyfile(last, partial)
        kept = [path for path in last.parent.glob("step-*.ckpt") if path.stem.removeprefix("step-").isdigit()]
        kept.sort(key=lambda path: int(path.stem.removeprefix("step-")))
        for path in kept[: -self.options.keep]:
            path.unlink()


def open_checkpoint(path: Path) -> dict[str, Any]:
    """Return a checkpoint's plain values. Its tensors take memory only when used."""
    if not path.is_file():
        raise InputError(f"There is no checkpoint at {path}. Check --ckpt_path.")
    try:
        _verify(path.absolute(), path.stat().st_mtime_ns)
        return dict(torch.load(path, "cpu", weights_only=True, mmap=True))
    except Exception as error:  # unpickling fails in many ways
        raise InputError(f"{path} is damaged, or is not a checkpoint of tensors and plain values.") from error


@cache
def _verify(path: Path, modified: int) -> None:
    """Test the archive's checksums, which torch stores for each tensor and never reads."""
    with ZipFile(path) as archive:
        if damaged := archive.testzip():
            raise BadZipFile(damaged)
