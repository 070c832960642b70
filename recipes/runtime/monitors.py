"""`--curvature.*` and `--probes.*`: the two instruments in a recipe's run."""

from dataclasses import dataclass
from typing import Any

from lightning import Trainer
from lightning.pytorch.cli import LightningArgumentParser

from callbacks import HessianMonitor, Instrument, LayerProbes
from datamodules import InputError
from datamodules.batching import WindowDataModule
from modules.probing import check_labels, choose_layers
from modules.training.tuner import Tuner
from recipes.runtime.metrics_log import MetricsLog
from recipes.runtime.report import Plot, Table
from recipes.runtime.report.curvature import describe_curvature, plot_density, plot_sharpness, save_density
from recipes.runtime.report.probes import describe_probes, report_probes
from recipes.runtime.run_folder import RunFolder
from recipes.runtime.terminal import say


@dataclass
class Monitors:
    """A run's curvature monitor and probes: their flags, their files and their part of the report."""

    curvature: HessianMonitor
    probes: LayerProbes

    @staticmethod
    def add_arguments(parser: LightningArgumentParser, defaults: dict[str, Any]) -> None:
        parser.add_class_arguments(HessianMonitor, "curvature", skip={"loss", "prefix"})
        parser.add_class_arguments(LayerProbes, "probes", skip={"data", "forward", "prefix"})
        parser.set_defaults(defaults)

    def check(self, module: Tuner, data: WindowDataModule, arguments: list[str]) -> None:
        """Refuse settings that cannot work, before the weights load.

        Probes are turned off where there is nothing to probe, unless a flag asks for them.
        """
        if not isinstance(self.curvature.batches, int):
            raise InputError("--curvature.batches is a number of batches.")
        if not self.probes.enabled:
            return
        if labelled := data.probe_set():
            self.probes.data = labelled
            choose_layers(module, self.probes.layers)
            check_labels(labelled, **self.probes.split)
        elif any(argument.startswith("--probes.") for argument in arguments):
            raise InputError(f"There is nothing to probe. {data.probing_hint}, or drop the --probes flags.")
        else:
            self.probes.every_n_steps = 0
            self.probes.time_budget = None

    def introduce(self) -> None:
        if data := self.probes.data:
            classes = ", ".join(f"{name} ({len(set(values) - {None})} classes)" for name, values in data.labels.items())
            say(f"Probing {len(data.examples):,} examples in {len(set(data.group_names())):,} groups for {classes}.")

    def refit(self, trainer: Trainer, checkpoint: dict[str, Any]) -> None:
        """Fit the probes to be saved on an earlier step's weights, which are the ones exported."""
        if self.probes.enabled:
            trainer.strategy.load_model_state_dict(checkpoint, strict=False)
            trainer.strategy.model_to_device()
            self.probes.try_to_measure(trainer, trainer.lightning_module)

    def save(self, folder: RunFolder) -> None:
        if self.probes.probes:
            with folder.staged("probes.safetensors") as path:
                self.probes.probes.save(path)
        if self.curvature.latest:
            save_density(folder, self.curvature.latest)

    def sections(self, metrics: MetricsLog) -> list[Table | Plot]:
        latest = self.curvature.latest
        measured = [*plot_sharpness(metrics), *(plot_density(latest) if latest else ()), *report_probes(metrics)]
        return [*measured, *self._tabulate_failures(metrics)]

    def summarise(self, results: dict[str, float]) -> str:
        """Return the last measurements as lines for the terminal."""
        curvature = [f"Curvature at the last step: {describe_curvature(results)}."] if self.curvature.latest else []
        return "\n".join([*curvature, *describe_probes(results)])

    def final_metrics(self, metrics: MetricsLog) -> dict[str, float]:
        """Return the last value of each metric, with `<monitor>/failed` as a count.

        A failed last measurement leaves no values.
        """
        final = metrics.latest()
        for instrument in self._instruments:
            failed_steps = _failed_steps(instrument, metrics)
            if not failed_steps:
                continue
            keys = [key for key in final if key.startswith(f"{instrument.prefix}/")]
            if failed_steps[-1] == max(metrics.series(key)[-1][0] for key in keys):
                final = {key: value for key, value in final.items() if key not in keys}
            final[f"{instrument.prefix}/failed"] = len(failed_steps)
        return final

    def describe_failures(self, metrics: MetricsLog) -> str:
        counts = {instrument.prefix: len(_failed_steps(instrument, metrics)) for instrument in self._instruments}
        return " ".join(f"Failed {name} measurements: {count}." for name, count in counts.items() if count)

    @property
    def _instruments(self) -> tuple[Instrument, ...]:
        return self.curvature, self.probes

    def _tabulate_failures(self, metrics: MetricsLog) -> list[Table]:
        rows = [
            [instrument.prefix, str(step), instrument.failures.get(step, "it was before the run resumed")]
            for instrument in self._instruments
            for step in _failed_steps(instrument, metrics)
        ]
        note = "Training went on without them. For less memory, lower --curvature.batch_size or --probes.batch_size."
        return [Table("Measurements that failed", ["monitor", "step", "cause"], rows, note)] if rows else []


def _failed_steps(instrument: Instrument, metrics: MetricsLog) -> list[int]:
    return [step for step, _ in metrics.series(f"{instrument.prefix}/failed")]
