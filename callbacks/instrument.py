"""When an instrument measures, and where its metrics go."""

import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, ClassVar

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_warn

from callbacks.host import Host
from callbacks.lightning_host import LightningHost
from datamodules.errors import InputError, require_at_least, setting
from modules.isolation import undisturbed
from modules.out_of_memory import OUT_OF_MEMORY, typed_out_of_memory
from modules.ranks import on_any_rank


class Instrument(Callback, ABC):
    """Measures before the first step, then at intervals, and after the last step. `trainer.validate` measures once.

    What is logged at step n is of the weights after n optimiser steps: `trainer.global_step`. A measurement that
    fails is logged as `<prefix>/failed`, and training goes on.

    It is a Lightning callback. `TransformersCallback` drives the same schedule from transformers' trainer.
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
        self.measures_in_validate = True
        self.history: dict[int, dict[str, float]] = {}  # each measurement's metrics, by step
        self.failures: dict[int, str] = {}  # why a measurement failed, by step
        self._seen = -1
        self.reset()

    @property
    def state_key(self) -> str:
        """The key of this callback's state in a checkpoint. It holds the class's name, which must therefore stay."""
        return f"{type(self).__qualname__}{ {'prefix': self.prefix}!r}"

    @property
    def enabled(self) -> bool:
        return bool(self.every_n_steps or self.time_budget)

    @abstractmethod
    def prepare(self, host: Host) -> None:
        """Fix the data, and refuse what cannot work, before the first step."""

    @abstractmethod
    def measure(self, host: Host) -> dict[str, float]:
        """Measure the module and return the metrics. All ranks call this together, and it must leave no trace."""

    def headline(self, metrics: dict[str, float]) -> dict[str, float]:
        """Return the few of a measurement's metrics that the console shows, under short names."""
        return {}

    def forget_latest(self) -> None:
        """Drop what the last measurement left, so that it is not taken for one of the present weights."""

    def reset(self) -> None:
        """Forget the last run's data and schedule."""
        self._prepared = False
        self._measured = -1
        self._resting_until = 0.0

    def logged_in(self, metrics: Mapping[str, float]) -> bool:
        return any(key.startswith(f"{self.prefix}/") for key in metrics)

    def recall(self, history: Mapping[int, dict[str, float]]) -> None:
        """Take the measurements that a run has logged so far, by step, in place of any others."""
        self.history = dict(history)
        self.failures = {}

    def begin(self, host: Host) -> None:
        self._seen = host.step - 1
        if host.is_training and not host.step:  # a new run, where this instrument may have watched another
            self.recall({})
        if not self.enabled:
            return
        # Any other fault here is a mistake, and shows before the first step.
        with suppress(*OUT_OF_MEMORY), typed_out_of_memory():
            self._prepare(host)

    def measure_if_due(self, host: Host, skip_logged: bool = False) -> None:
        """Measure if the schedule says so. With `skip_logged`, pass over a step that `history` has already."""
        seen = self._seen
        self._seen = host.step
        if not self.enabled or host.step == seen:  # in the middle of a global batch
            return
        if self.time_budget:
            due = not on_any_rank(time.monotonic() < self._resting_until, host.device)
        else:
            due = host.step // self.every_n_steps > seen // self.every_n_steps  # two optimisers count two steps a batch
        if due and not (skip_logged and host.step in self.history):
            self._record(host)

    def end(self, host: Host) -> None:
        if self.enabled and host.step != self._measured:
            self._record(host)

    def try_to_measure(self, host: Host) -> dict[str, float]:
        """Return the metrics of `measure`, or if that raises, `<name>/failed`."""
        try:
            with typed_out_of_memory():
                self._prepare(host)
                with host.measuring():
                    return self.measure(host)
        except OUT_OF_MEMORY:
            cause = "it ran out of memory"
        except Exception as error:  # whatever it is, the training is worth more than one measurement
            cause = f"{type(error).__name__}: {error}"
        self.failures[host.step] = " ".join(cause.split()).rstrip(".")
        self.forget_latest()
        rank_zero_warn(f"The {self.prefix} measurement at step {host.step} failed: {self.failures[host.step]}.")
        return {f"{self.name}/failed": 1.0}

    def on_init_end(self, *_: Any, **__: Any) -> None:
        """Refuse to be a callback of transformers' trainer, which calls this hook first. Lightning has no such hook."""
        name = type(self).__name__
        raise InputError(f"In a transformers trainer, pass callbacks=[TransformersCallback({name}(...))].")

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.reset()

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.begin(LightningHost(trainer, module))

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, batch: Any, index: int) -> None:
        self.measure_if_due(LightningHost(trainer, module))

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self.end(LightningHost(trainer, module))

    def on_fit_end(self, trainer: Trainer, module: LightningModule) -> None:
        if self.enabled and self._measured < 0:  # there was no step to take
            trainer.strategy.model_to_device()
            self.on_train_start(trainer, module)
            self.on_train_end(trainer, module)

    def on_validation_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        if self.measures_in_validate and trainer.state.fn == TrainerFn.VALIDATING:
            host = LightningHost(trainer, module)
            self.reset()
            self.begin(host)
            self.end(host)

    def _prepare(self, host: Host) -> None:
        if not self._prepared:
            with host.measuring(), undisturbed(host.module):
                self.prepare(host)
            self._prepared = True

    def _record(self, host: Host) -> None:
        began = time.monotonic()
        self._measured = host.step
        measured = self.try_to_measure(host)
        if metrics := {key.replace(self.name, self.prefix, 1): value for key, value in measured.items()}:
            self.history[host.step] = metrics if host.is_training else self.history.get(host.step, {}) | metrics
            shown_prefix = "" if self.prefix == self.name else f"{self.prefix}/"
            host.log(metrics, {shown_prefix + name: value for name, value in self.headline(measured).items()})
        self._resting_until = began + (time.monotonic() - began) / (self.time_budget or 1)
