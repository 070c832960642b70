"""The instruments in transformers' `Trainer`, and in TRL's trainers."""

import warnings
from collections.abc import Callable
from typing import Any

from transformers import TrainerCallback

from callbacks.instrument import Instrument
from callbacks.transformers_host import TransformersHost
from callbacks.transformers_internals import calling_trainer
from datamodules import InputError


class TransformersCallback(TrainerCallback):
    """Runs monitors such as `HessianMonitor` in a transformers trainer, on its loss and data, and to its loggers.

    Args:
        monitors: One or more.
        report: `report(output_dir, log_history)` is called after each measurement, and at the end.
            `recipes.runtime.write_report` draws glassfit's report there.
    """

    def __init__(
        self, *monitors: Instrument, report: Callable[[str, list[dict[str, Any]]], object] | None = None
    ) -> None:
        if not monitors or not all(isinstance(monitor, Instrument) for monitor in monitors):
            raise InputError("TransformersCallback takes monitors, as in TransformersCallback(HessianMonitor(50)).")
        if len({monitor.prefix for monitor in monitors}) < len(monitors):
            raise InputError("Two monitors would log the same keys. Give one of them another `prefix`.")
        self.monitors = monitors
        self.report = report

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        host = TransformersHost(calling_trainer())
        for monitor in self.monitors:
            monitor.reset()
            monitor.recall({entry["step"]: entry for entry in state.log_history if monitor.logged_in(entry)})
            monitor.begin(host)
            monitor.measure_if_due(host, skip_logged=True)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        host = TransformersHost(calling_trainer())
        for monitor in self.monitors:
            if control.should_training_stop:
                monitor.end(host)
            else:
                monitor.measure_if_due(host)
        if not control.should_training_stop and any(host.step in monitor.history for monitor in self.monitors):
            self._report(args, state)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Measure the last step of a run that was stopped early, unless an earlier step's weights have been loaded."""
        if not args.load_best_model_at_end:
            host = TransformersHost(calling_trainer())
            for monitor in self.monitors:
                monitor.end(host)
        self._report(args, state)

    def _report(self, args: Any, state: Any) -> None:
        if not (self.report and state.is_world_process_zero):
            return
        try:
            self.report(args.output_dir, state.log_history)
        except Exception as error:  # the training is worth more than a view of it
            warnings.warn(f"The report was not drawn: {error}", stacklevel=1)
