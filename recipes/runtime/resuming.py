"""What a resumed run tells its user: where it goes on, and what becomes of the learning rate."""

import math
import shlex
from typing import Any

from lightning import Callback, LightningModule, Trainer

from datamodules import InputError
from datamodules.batching import WindowDataModule
from recipes.runtime.changeable_settings import START_ANEW
from recipes.runtime.run_folder import RunFolder
from recipes.runtime.terminal import say
from recipes.runtime.version1 import find_misread_row, upgrade_digests


def require_same_data(checkpoint: dict[str, Any], data: WindowDataModule) -> None:
    """Refuse to resume on other data than the checkpoint was trained on."""
    stored = checkpoint["data"]
    digests = data.digests()
    if "provenance" not in checkpoint:
        digests = upgrade_digests(digests, stored)
    if stored != sorted(digests.values()):
        raise InputError(f"The data has changed since this run began. Restore it, {START_ANEW}.")
    if "provenance" not in checkpoint and (misread := find_misread_row(data.files, stored)):
        raise InputError(
            f"When this run began, {misread}, so it would not go on with the same rows. Leave such a column out with "
            f"--data.columns '{{NAME: null}}', {START_ANEW}."
        )


def describe_resume(trainer: Trainer, batch_size: int, checkpoint: dict[str, Any]) -> str:
    """Say from which step a run resumes, and how its global batch is divided."""
    if not checkpoint:
        return "The run ended before its first checkpoint, so it starts over."
    global_batch = f"{trainer.world_size} x {batch_size} x {trainer.accumulate_grad_batches}"
    return (
        f"Resuming after step {checkpoint['global_step']}, with the optimiser's state and the place in the data. "
        f"Ranks x batch size x accumulation: {global_batch}."
    )


def describe_safe_weights(recipe: str, folder: RunFolder, step: int) -> str:
    """Say where the weights are and how to go on, for a failure that comes after a save."""
    command = f"python -m recipes.{recipe} fit --run_dir {shlex.quote(str(folder.path))} --ckpt_path last"
    return f"The weights of step {step} are safe in {folder.checkpoint('last')}. Go on with: {command}"


class ResumeNotice(Callback):
    """Says when a resumed run has a longer or shorter schedule than its checkpoint had, or no step left to take."""

    def __init__(self, resumed_step: int) -> None:
        self.resumed_step = resumed_step

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        scheduler: Any = trainer.lr_scheduler_configs[0].scheduler
        peak = scheduler.base_lrs[0]
        stored_rate = scheduler.get_last_lr()[0]
        rate = peak * scheduler.lr_lambdas[0](scheduler.last_epoch)
        if not math.isclose(rate, stored_rate):
            say(
                f"The learning rate now follows a schedule of {trainer.estimated_stepping_batches} steps, so it moves "
                f"from {stored_rate / peak:.0%} to {rate / peak:.0%} of its peak. This is not the run that so many "
                "steps would have given from the start. For a new warm-up, start a new run from this one's export."
            )

    def on_fit_end(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.global_step == self.resumed_step:
            say(
                f"Nothing is left to train: the run ended at step {self.resumed_step}, and is only exported and scored "
                "again. To train further, raise --trainer.max_epochs, --trainer.max_steps or --checkpoint.patience."
            )
