"""`--curvature.*` and `--probes.*`: the two instruments in a recipe's run."""

from dataclasses import dataclass
from typing import Any

from lightning import Trainer
from lightning.pytorch.cli import LightningArgumentParser

from callbacks import HessianMonitor, LayerProbes
from datamodules import InputError
from datamodules.batching import WindowDataModule
from modules.probing.states import choose_layers
from modules.probing.survey import check_labels
from modules.tuner import Tuner
from recipes.runtime.metrics_log import MetricsLog
from recipes.runtime.report import Plot, Table
from recipes.runtime.report.curvature import describe_curvature, plot_density, plot_sharpness, save_density
from recipes.runtime.report.probes import report_probes
from recipes.runtime.run_folder import RunFolder
from recipes.runtime.terminal import say


@dataclass
class Monitors:
    curvature: HessianMonitor
    probes: LayerProbes

    @staticmethod
    def add_arguments(parser: LightningArgumentParser, defaults: dict[str, Any]) -> None:
        parser.add_class_arguments(HessianMonitor, "curvature", skip={"loss", "prefix"})
        parser.add_class_arguments(LayerProbes, "probes", skip={"data", "forward", "prefix"})
        parser.set_defaults(defaults)

    def check(self, module: Tuner, data: WindowDataModule, arguments: list[str]) -> None:
        """Before the weights load. Probes are off where there is nothing to probe, unless a flag asks for them."""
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
            self.probes.every_n_steps, self.probes.time_budget = 0, None

    def introduce(self) -> None:
        if data := self.probes.data:
            classes = ", ".join(f"{name} ({len(set(own) - {None})} classes)" for name, own in data.labels.items())
            say(f"Probing {len(data.examples):,} examples in {len(set(data.group_names())):,} groups for {classes}.")

    def refit(self, trainer: Trainer, checkpoint: dict[str, Any]) -> None:
        """Fit the probes to be saved on an earlier step's weights, which are the ones exported."""
        if self.probes.enabled:
            trainer.strategy.load_model_state_dict(checkpoint, strict=False)
            trainer.strategy.model_to_device()
            self.probes.measure(trainer, trainer.lightning_module)

    def save(self, folder: RunFolder) -> None:
        if self.probes.probes:
            with folder.staged("probes.safetensors") as path:
                self.probes.probes.save(path)
        if self.curvature.latest:
            save_density(folder, self.curvature.latest)

    def sections(self, metrics: MetricsLog) -> list[Table | Plot]:
        latest = self.curvature.latest
        return [*plot_sharpness(metrics), *(plot_density(latest) if latest else ()), *report_probes(metrics)]

    def summarise(self, results: dict[str, float]) -> str:
        return f"Curvature at the last step: {describe_curvature(results)}." if self.curvature.latest else ""
