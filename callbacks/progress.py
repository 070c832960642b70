"""A progress bar for a terminal, which becomes an occasional line in a log file."""

import shutil
import sys
import time
from datetime import timedelta
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar


class Progress(ProgressBar):
    """One line on standard error: the stage, how far it is, the time left and the latest metrics."""

    def __init__(self, log_every_seconds: float = 30) -> None:
        super().__init__()
        self.log_every_seconds = log_every_seconds
        self._enabled = True
        self._shown = 0.0
        self._losses = ""
        self._began: dict[str, tuple[float, int]] = {}

    def enable(self) -> None:
        self._enabled = True

    def disable(self) -> None:
        self._enabled = False

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, out: Any, batch: Any, index: int) -> None:
        done = index + 1
        total = trainer.num_training_batches
        accumulation = trainer.accumulate_grad_batches
        if done % accumulation == 0:  # reading a metric waits for the device
            train_loss = {name: value for name, value in trainer.callback_metrics.items() if name == "train/loss"}
            self._losses = "".join(
                f"  {name} {value:{'.3f' if 'loss' in name else '.3g'}}"
                for name, value in (train_loss | trainer.progress_bar_metrics).items()
            )
        if trainer.max_steps > 0:
            total = min(total, done + (trainer.max_steps - trainer.global_step) * accumulation - done % accumulation)
        self.show(f"Epoch {trainer.current_epoch + 1}", done, max(done, total), self._losses)

    def on_validation_batch_end(
        self, trainer: Trainer, module: Any, out: Any, batch: Any, index: int, dataloader_idx: int = 0
    ) -> None:
        if not trainer.sanity_checking:
            self._show_loaders("Validating", trainer.num_val_batches, dataloader_idx, index)

    def on_test_batch_end(
        self, trainer: Trainer, module: Any, out: Any, batch: Any, index: int, dataloader_idx: int = 0
    ) -> None:
        self._show_loaders("Testing", trainer.num_test_batches, dataloader_idx, index)

    def on_predict_batch_end(self, trainer: Trainer, module: Any, out: Any, batch: Any, index: int, *_: Any) -> None:
        self.show("Predicting", index + 1, trainer.num_predict_batches[0])

    def _show_loaders(self, stage: str, batches: list[int | float], loader: int, index: int) -> None:
        """Count the batches of all a stage's loaders as one series."""
        self.show(stage, int(sum(batches[:loader])) + index + 1, sum(batches))

    def show(self, stage: str, done: int, total: float, extra: str = "") -> None:
        if not self._enabled or total <= 1:
            return
        now = time.monotonic()
        terminal = sys.stderr.isatty()
        finished = done == total
        began, first = self._began.setdefault(stage, (now, done))
        if terminal or finished or now - self._shown >= self.log_every_seconds:
            self._shown = now
            if finished:
                extra = f"  in {timedelta(seconds=round(now - began))}{extra}"
            elif done > first:
                extra = f"  {timedelta(seconds=round((now - began) / (done - first) * (total - done)))} left{extra}"
            line = f"{stage}  {done}/{total}{extra}"
            if terminal:  # a line that wraps could not be overwritten
                line = f"\r\x1b[K{line if finished else line[: shutil.get_terminal_size().columns - 1]}"
            print(line, end="\n" if finished or not terminal else "", file=sys.stderr)
        if finished:
            del self._began[stage]
