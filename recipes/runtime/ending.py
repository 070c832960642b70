"""Where a run stops: between optimiser steps, and after validating the weights that it ends with."""

from typing import Any

from lightning import Callback, LightningModule, Trainer

from modules.lightning_internals import is_accumulating


class Ending(Callback):
    """Has Lightning validate after the last step, which by itself it does only at the end of an epoch.

    Attributes:
        wanted: Whether the run is to stop, at the latest when this optimiser step is complete.
    """

    def __init__(self) -> None:
        self.wanted = False

    def stop_between_steps(self, trainer: Trainer, wanted: bool) -> None:
        self.wanted |= wanted or trainer.should_stop
        trainer.should_stop = self.wanted and not is_accumulating(trainer)

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, out: Any, batch: Any, index: int) -> None:
        last = trainer.is_last_batch and trainer.current_epoch + 1 == trainer.max_epochs
        self.stop_between_steps(trainer, last or trainer.global_step == trainer.max_steps)
        if trainer.should_stop and trainer.check_val_every_n_epoch:
            trainer.check_val_every_n_epoch = 1
