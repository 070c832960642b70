"""`--curvature.*`, `--probes.*` and `--traits.*`: the instruments in a recipe's run."""

from dataclasses import dataclass
from typing import Any

from lightning import Trainer
from lightning.pytorch.cli import LightningArgumentParser

from callbacks import HessianMonitor, Instrument, LayerProbes, TraitMonitor
from callbacks.lightning_host import LightningHost
from datamodules import InputError
from datamodules.batching import WindowDataModule
from datamodules.probing import ProbeSet
from modules.probing import check_labels, choose_layers
from modules.training.tuner import Tuner
from recipes.runtime.metrics_log import MetricsLog
from recipes.runtime.report import Plot, Table
from recipes.runtime.report.curvature import describe_curvature, plot_density, save_density
from recipes.runtime.report.probes import describe_probes
from recipes.runtime.report.stability import median_stability
from recipes.runtime.report.training import report_series
from recipes.runtime.report.traits import tabulate_samples, tabulate_traits, traits_shifted_at_last
from recipes.runtime.run_folder import RunFolder
from recipes.runtime.terminal import say
from recipes.runtime.traits import TraitOptions


@dataclass
class Monitors:
    """A run's curvature monitor, probes and traits: their flags, their files and their part of the report."""

    curvature: HessianMonitor
    probes: LayerProbes
    traits: TraitMonitor | None = None

    def __post_init__(self) -> None:
        for instrument in self.instruments:
            instrument.measures_in_validate = False  # `fit` validates too, and `validate` takes no monitor's flags

    @staticmethod
    def add_arguments(parser: LightningArgumentParser, defaults: dict[str, Any]) -> None:
        parser.add_class_arguments(HessianMonitor, "curvature", skip={"loss", "prefix", "reference"})
        parser.add_class_arguments(LayerProbes, "probes", skip={"data", "forward", "prefix", "tokenizer"})
        parser.add_class_arguments(TraitOptions, "traits")
        parser.set_defaults(defaults)

    def check(self, module: Tuner, data: WindowDataModule, arguments: list[str]) -> None:
        """Refuse settings that cannot work, before the weights load.

        Probes are turned off where there is nothing to probe, unless a flag asks for them.
        """
        if not isinstance(self.curvature.batches, int):
            raise InputError("--curvature.batches is a number of batches.")
        if self.curvature.enabled and self.curvature.reference_path:
            data.validating_on(self.curvature.reference_path)
        if self.traits:
            self.traits.check(module)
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
        if isinstance(data := self.probes.data, ProbeSet):
            classes = ", ".join(f"{name} ({len(set(values) - {None})} classes)" for name, values in data.labels.items())
            say(f"Probing {len(data.examples):,} examples in {len(set(data.group_names())):,} groups for {classes}.")

    def refit(self, trainer: Trainer, checkpoint: dict[str, Any]) -> None:
        """Fit the probes to be saved on an earlier step's weights, which are the ones exported."""
        if self.probes.enabled:
            trainer.strategy.load_model_state_dict(checkpoint, strict=False)
            trainer.strategy.model_to_device()
            self.probes.try_to_measure(LightningHost(trainer, trainer.lightning_module))

    def save(self, folder: RunFolder) -> None:
        if self.probes.probes:
            with folder.staged("probes.safetensors") as path:
                self.probes.probes.save(path)
        if self.curvature.latest:
            save_density(folder, self.curvature.latest)

    def sections(self, metrics: MetricsLog) -> list[Table | Plot]:
        latest = self.curvature.latest
        sections = [*report_series(metrics), *(plot_density(latest) if latest else ())]
        if self.traits and self.traits.samples:
            sections.append(tabulate_samples("Sampled replies to the traits' prompts, at last", self.traits.samples))
        return [*sections, *self._tabulate_failures(metrics)]

    def summaries(self, metrics: MetricsLog) -> list[Table]:
        """Return tables for the terminal."""
        return [tabulate_traits(metrics)] if traits_shifted_at_last(metrics) else []

    def summarise(self, results: dict[str, float]) -> str:
        """Return the last measurements as lines for the terminal."""
        measured = describe_curvature(results)
        curvature = [f"Curvature at the last step: {measured}."] if measured else []
        return "\n".join([*curvature, *describe_probes(results)])

    def final_metrics(self, metrics: MetricsLog) -> dict[str, float]:
        """Return the last value of each metric, with `<monitor>/failed` as a count.

        A monitor's values are those of its last measurement alone, so one that failed leaves none.
        """
        final = metrics.latest()
        for instrument in self.instruments:
            opening = f"{instrument.prefix}/"
            steps = [step for step, row in metrics.rows.items() if instrument.logged_in(row)]
            last = metrics.rows[max(steps)] if steps else {}
            final = {key: value for key, value in final.items() if key in last or not key.startswith(opening)}
            if failed_steps := _failed_steps(instrument, metrics):
                final[f"{opening}failed"] = len(failed_steps)
        return final | median_stability(metrics)

    def describe_failures(self, metrics: MetricsLog) -> str:
        counts = {instrument.prefix: len(_failed_steps(instrument, metrics)) for instrument in self.instruments}
        return " ".join(f"Failed {name} measurements: {count}." for name, count in counts.items() if count)

    @property
    def instruments(self) -> tuple[Instrument, ...]:
        return tuple(filter(None, (self.curvature, self.probes, self.traits)))

    def _tabulate_failures(self, metrics: MetricsLog) -> list[Table]:
        rows = [
            [instrument.prefix, str(step), instrument.failures.get(step, "it was before the run resumed")]
            for instrument in self.instruments
            for step in _failed_steps(instrument, metrics)
        ]
        note = "Training went on without them. For less memory, lower the monitor's batch_size."
        return [Table("Measurements that failed", ["monitor", "step", "cause"], rows, note)] if rows else []


def _failed_steps(instrument: Instrument, metrics: MetricsLog) -> list[int]:
    return [step for step, _ in metrics.series(f"{instrument.prefix}/failed")]
