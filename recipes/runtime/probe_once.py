"""What `validate` and `test` do with --data.probe_path: probe the weights that they score."""

from dataclasses import replace
from typing import Any

from lightning import LightningModule, Trainer

from callbacks import LayerProbes
from callbacks.lightning_host import LightningHost
from recipes.runtime.report import Findings
from recipes.runtime.report.probes import tabulate_probes


def probe_once(probes: LayerProbes, trainer: Trainer, module: LightningModule, data: Any) -> dict[str, float]:
    """Return the probes' metrics on the rows of --data.probe_path, if there are any. All ranks call this together."""
    if not (probes.enabled and getattr(data, "probe_path", None)):
        return {}
    probes.data = data.probe_set()
    trainer.strategy.model_to_device()  # Lightning has moved it to the host
    host = LightningHost(trainer, module)
    probes.prepare(host)
    return {key: value for key, value in probes.measure(host).items() if not key.endswith("/untrained")}


def with_probes(findings: Findings, probed: dict[str, float]) -> Findings:
    """Return the findings, with the probes' metrics and their table."""
    sections = [*findings.sections, *tabulate_probes(probed, "probes", "Probes")]
    return replace(findings, sections=sections, results=findings.results | probed)
