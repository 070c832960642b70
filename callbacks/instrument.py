"""When an instrument measures, and where its metrics go."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, ClassVar

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities import rank_zero_warn

from datamodules.errors import InputError, require_at_least, setting
from modules.isolation import undisturbed
from modules.out_of_memory import OUT_OF_MEMORY, typed_out_of_memory
from modules.ranks import on_any_rank


class Instrument(Callback, ABC):
    """Measures before the first step, then at intervals, and after the last step.

    What is logged at step n is of the weights after n optimiser steps: `trainer.global_step`. A measurement that
    fails is logged as `<prefix>/failed`, and training goes on.
    """

    name: ClassVar[str]

    def __init__(self, every_n_steps: int, time_budget: float | None, prefix: str | None = None) -> None:
        require_at_least(0, self.name, every_n_steps=every_n_steps)
        if time_budget is not None and not 0 < time_budget < 1:
            raise InputError(
                f"{setting(f'{self.name}.time_budget')} is a share of the time, such as 0.05, not {time_budget}."
            )
        self.every_n_steps = every_n_steps
        self.time_budget = time_budget
        self.prefix = prefix or self.name
        self.history: dict[int, dict[str, float]] = {}  # each measurement's metrics, by step
        self.failures: dict[int, str] = {}  # why a measurement failed, by step
        self._prepared = False
        self._seen = -1
        self._measured = -1
        self._resting_until = 0.0

    @property
    def state_key(self) -> str:
        """The key of this callback's state in a checkpoint. It holds the class's name, which must therefore stay."""
        return f"{type(self).__qualname__}{ {'prefix': self.prefix}!r}"

    @property
    def enabled(self) -> bool:
        return bool(self.every_n_steps or self.time_budget)

    @abstractmethod
    def prepare(self, trainer: Trainer, module: LightningModule) -> None:
        """Fix the data, and refuse what cannot work, before the first step."""

    @abstractmethod
    def measure(self, trainer: Trainer, module: LightningModule) -> dict[str, float]:
        """Measure the module and return the metrics. All ranks call this together, and it must leave no trace."""

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._prepared = False
        self._measured = -1
        self._resting_until = 0.0

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._seen = trainer.global_step - 1
        if not self.enabled:
            return
        # Any other fault here is a mistake, and shows before the first step.
        with suppress(*OUT_OF_MEMORY), typed_out_of_memory():
            self._prepare(trainer, module)

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, batch: Any, index: int) -> None:
        step = trainer.global_step
        seen = self._seen
        self._seen = trainer.global_step
        if not self.enabled or step == seen:  # in the middle of a global batch
            return
        if self.time_budget:
            due = not on_any_rank(time.monotonic() < self._resting_until, trainer.strategy.root_device)
        else:
            due = step // self.every_n_steps > seen // self.every_n_steps  # two optimisers count two steps a batch
        if due:
            self._record(trainer, module)

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        if self.enabled and trainer.global_step != self._measured:
            self._record(trainer, module)

    def on_fit_end(self, trainer: Trainer, module: LightningModule) -> None:
        if self.enabled and self._measured < 0 and trainer.global_step:  # it was resumed with no step left to take
            trainer.strategy.model_to_device()
            self.on_train_start(trainer, module)
            self.on_train_end(trainer, module)

    def try_to_measure(self, trainer: Trainer, module: LightningModule) -> dict[str, float]:
        """Return the metrics of `measure`, or if that raises, `<name>/failed`."""
        try:
            with typed_out_of_memory():
                self._prepare(trainer, module)
                with _validating(trainer):
                    return self.measure(trainer, module)
        except OUT_OF_MEMORY:
            cause = "it ran out of memory"
        except Exception as error:  # whatever it is, the training is worth more than one measurement
            cause = f"{type(error).__name__}: {error}"
        step = trainer.global_step
        self.failures[step] = " ".join(cause.split()).rstrip(".")
        self.forget_latest()
        rank_zero_warn(f"The {self.prefix} measurement at step {step} failed: {self.failures[step]}.")
        return {f"{self.name}/failed": 1.0}

    def forget_latest(self) -> None:
        """Drop what the last measurement left, so that it is not taken for one of the present weights."""

    def _prepare(self, trainer: Trainer, module: LightningModule) -> None:
        if not self._prepared:
            with _validating(trainer), undisturbed(module):
                self.prepare(trainer, module)
            self._prepared = True

    def _record(self, trainer: Trainer, module: LightningModule) -> None:
        began = time.monotonic()
        step = trainer.global_step
        self._measured = step
        measured = self.try_to_measure(trainer, module)
        if metrics := {key.replace(self.name, self.prefix, 1): value for key, value in measured.items()}:
            self.history[step] = metrics
            trainer.callback_metrics.update({name: torch.tensor(value) for name, value in metrics.items()})
            for logger in trainer.loggers:
                logger.log_metrics(metrics, step=step)
        self._resting_until = began + (time.monotonic() - began) / (self.time_budget or 1)


@contextmanager
def _validating(trainer: Trainer) -> Iterator[None]:
    """Put the trainer into its validation stage, since modules ask it whether to augment their data."""
    stage = trainer.state.stage
    trainer.state.stage = RunningStage.VALIDATING
    try:
        yield
    finally:
        trainer.state.stage = stage
