"""Probes' scores as heat maps of layer by step, and beside their controls."""

import re
from collections import defaultdict
from typing import Any

import numpy as np
from matplotlib.ticker import FuncFormatter, MaxNLocator

from recipes.runtime.metrics_log import MetricsLog
from recipes.runtime.report.sections import Plot, Table, with_interval

SHOWN_LABELS = 20
_CONTROLS = (
    "Majority: the commonest class. Words: logistic regression on word counts. Permuted: the probe fitted on shuffled "
    "labels. Untrained: the probe before the first step. PCA k: on the first k principal components alone."
)


def report_probes(metrics: MetricsLog) -> list[Table | Plot]:
    probed = {step: row for step, row in sorted(metrics.rows.items()) if _layers(row, "probes")}
    if not probed:
        return []
    last = probed[max(probed)]
    layers = _layers(last, "probes")
    shown = dict(list(layers.items())[:SHOWN_LABELS])

    def draw(panels: Any) -> None:
        panels = panels if isinstance(panels, list) else [panels]
        for axes, (label, own) in zip(panels, shown.items(), strict=True):
            grid = [[row.get(f"probes/{label}/layer_{n}/accuracy", np.nan) for row in probed.values()] for n in own]
            image = axes.imshow(grid, origin="lower", aspect="auto", vmin=0, vmax=1, interpolation="nearest")
            axes.set(title=label, xlabel="step", ylabel="layer" if axes is panels[0] else "")
            for axis, names in ((axes.xaxis, list(probed)), (axes.yaxis, own)):
                axis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
                axis.set_major_formatter(FuncFormatter(lambda n, _, names=names: dict(enumerate(names)).get(n, "")))
        panels[0].figure.colorbar(image, ax=panels, label="accuracy")

    note = "On held-out groups." + (f" The first {SHOWN_LABELS} of {len(layers)} labels." if shown != layers else "")
    plot = Plot("Probe accuracy by layer and step", draw, note, panels=len(shown))
    return [plot, *tabulate_probes(last, "probes", "Probes at the last step")]


def tabulate_probes(figures: dict[str, float], prefix: str, title: str) -> list[Table]:
    """Each label's best layer, among the keys under `prefix`."""
    controls = list(dict.fromkeys(key.rpartition("/")[2] for key in figures if re.match(f"{prefix}/.*/control/", key)))
    rows = []
    for label in _layers(figures, prefix):
        own = f"{prefix}/{label}"
        best = best_layer(figures, prefix, label)
        keys = [f"{own}/layer_{best}/{name}" for name in ("accuracy", "f1", "auroc")]
        keys += [
            key if (key := f"{own}/control/{name}") in figures else f"{own}/layer_{best}/control/{name}"
            for name in controls
        ]
        name = label if figures[f"{own}/converged"] else f"{label} (not converged)"
        rows.append([name, f"{figures[f'{own}/n']:.0f}", str(best), *(with_interval(figures, key) for key in keys)])
    note = (
        "Each label's best layer, with 95% intervals. It is picked by the very accuracy shown, which flatters it; "
        f"results.json has every layer. {_CONTROLS}"
    )
    columns = ["label", "n", "layer", "accuracy", "F1", "AUROC", *(name.replace("pca_", "PCA ") for name in controls)]
    return [Table(title, columns, rows, note)] if rows else []


def best_layer(figures: dict[str, float], prefix: str, label: str) -> int | None:
    layers = _layers(figures, prefix)[label]
    return max(layers, key=lambda n: figures[f"{prefix}/{label}/layer_{n}/accuracy"], default=None)


def _layers(figures: dict[str, float], prefix: str) -> dict[str, list[int]]:
    layers = defaultdict(list)
    for key in figures:
        if found := re.fullmatch(rf"{prefix}/(.+)/layer_(\d+)/accuracy", key):
            layers[found[1]].append(int(found[2]))
    return layers
