"""`--curvature.*` and `--probes.*`: the two instruments in a recipe's run."""

from dataclasses import dataclass
from typing import Any

from lightning.pytorch.cli import LightningArgumentParser

from callbacks import HessianMonitor, LayerProbes
from datamodules import InputError
from datamodules.batching import WindowDataModule
from modules.probing.states import choose_layers
from modules.probing.survey import check_labels
from modules.tuner import Tuner
from recipes.runtime.curvature_report import describe_curvature, plot_density, plot_sharpness, save_density
from recipes.runtime.metrics_log import MetricsLog
from recipes.runtime.probe_report import report_probes
from recipes.runtime.report import Plot, Table
from recipes.runtime.run_folder import RunFolder


@dataclass
class Monitors:
    curvature: HessianMonitor
    probes: LayerProbes

    @staticmethod
    def add_arguments(parser: LightningArgumentParser, defaults: dict[str, Any]) -> None:
        parser.add_class_arguments(HessianMonitor, "curvature", skip={"loss"})
        parser.add_class_arguments(LayerProbes, "probes", skip={"data", "forward"})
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
