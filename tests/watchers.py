"""Callbacks that tests put into other processes, through --trainer.callbacks."""

import os
import signal
from pathlib import Path

import torch
from lightning import Callback

from modules.backbone import ModelSource


class HeldAtLoad(Callback):
    """Writes how many numbers a rank holds just as the model has loaded, before any engine exists."""

    def __init__(self, folder: str):
        self.folder = Path(folder)

    def setup(self, trainer, module, stage):
        def load(*args, **kwargs):
            model = ModelSource.load_base(module.source, *args, **kwargs)
            held = sum(each.numel() + getattr(each, "ds_tensor", torch.empty(0)).numel() for each in model.parameters())
            (self.folder / f"held-{trainer.global_rank}").write_text(str(held))
            return model

        module.source.load_base = load


class Signal(Callback):
    """Signals every process of the run, loader workers too, in mid-window or half way through a save."""

    def __init__(self, name: str, step: int, saving: bool = False):
        self.number, self.step, self.saving = signal.Signals[name], step, saving

    def on_train_batch_start(self, trainer, module, batch, index):
        if trainer.is_global_zero and trainer.global_step == self.step and index % 2 and not self.saving:
            os.killpg(0, self.number)

    def on_save_checkpoint(self, trainer, module, checkpoint):
        def save_half(checkpoint, path, **options):
            torch.save(checkpoint, path)
            os.truncate(path, path.stat().st_size // 2)
            os.killpg(0, self.number)

        if self.saving and trainer.global_step == self.step:
            trainer.strategy.checkpoint_io.save_checkpoint = save_half


class LastRankDies(Callback):
    def __init__(self, step: int):
        self.step = step

    def on_train_batch_start(self, trainer, module, batch, index):
        if trainer.global_step == self.step and trainer.global_rank == trainer.world_size - 1:
            os.kill(os.getpid(), signal.SIGKILL)


class Poison(Callback):
    """Makes the last rank's loss NaN, once `step` steps are done."""

    def __init__(self, step: int):
        self.step = step

    def on_train_batch_start(self, trainer, module, batch, index):
        if trainer.global_step == self.step and trainer.global_rank == trainer.world_size - 1:
            module.backbone.model.get_input_embeddings().register_forward_hook(lambda *call: call[-1] * torch.nan)


class SpoilLastStep(Callback):
    """So that an earlier step is the best."""

    def on_train_batch_end(self, trainer, module, *_):
        for weight in module.parameters():
            if trainer.is_last_batch and weight.requires_grad:
                weight.data.normal_()


class SpoilLastEpoch(Callback):
    """The same for sharded weights, by way of the logits in that epoch's validations."""

    def on_validation_start(self, trainer, module):
        scale = 50 if trainer.current_epoch + 1 == trainer.max_epochs else 1
        self.hook = module.backbone.model.model.norm.register_forward_hook(lambda *call: scale * call[-1])

    def on_validation_end(self, trainer, module):
        self.hook.remove()


class SpoilReward(Callback):
    """Makes `tests.rewards.late_nan` return NaN after three steps."""

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 3:
            Path(os.environ["LATE_NAN"]).touch()


class LastRankCannotMeasure(Callback):
    """The last rank runs out of memory in every pass that a monitor makes after the first step."""

    def on_train_start(self, trainer, module):
        def fail(*_):
            if trainer.global_rank == 1 and trainer.global_step == 1 and trainer.validating:
                raise torch.OutOfMemoryError("CUDA out of memory.")

        module.backbone.taps.blocks[0].register_forward_pre_hook(fail)
