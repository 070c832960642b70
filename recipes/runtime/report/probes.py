"""Probes' scores as heat maps of layer by step, and beside their controls."""

import re
from collections import defaultdict
from typing import Any

import numpy as np
from matplotlib.ticker import FuncFormatter, MaxNLocator

from recipes.runtime.metrics_log import MetricsLog
from recipes.runtime.report.sections import Plot, Table, with_interval

SHOWN_LABELS = 20
_PRINTED_LABELS = 4
_CONTROLS = (
    "Majority: the commonest class. Words: logistic regression on word counts. Permuted: the probe fitted on shuffled "
    "labels. Untrained: the probe before the first step. PCA k: on the first k principal components alone."
)


def report_probes(metrics: MetricsLog) -> list[Table | Plot]:
    """Return the plot and the table of the probes that were logged during training."""
    probed = {step: row for step, row in sorted(metrics.rows.items()) if _layers(row, "probes")}
    if not probed:
        return []
    last = probed[max(probed)]
    layers = _layers(last, "probes")
    shown = dict(list(layers.items())[:SHOWN_LABELS])

    def draw(panels: Any) -> None:
        panels = panels if isinstance(panels, list) else [panels]
        for axes, (label, label_layers) in zip(panels, shown.items(), strict=True):
            grid = [
                [row.get(f"probes/{label}/layer_{layer}/accuracy", np.nan) for row in probed.values()]
                for layer in label_layers
            ]
            image = axes.imshow(grid, origin="lower", aspect="auto", vmin=0, vmax=1, interpolation="nearest")
            axes.set(title=label, xlabel="step", ylabel="layer" if axes is panels[0] else "")
            for axis, names in ((axes.xaxis, list(probed)), (axes.yaxis, label_layers)):
                axis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
                axis.set_major_formatter(
                    FuncFormatter(lambda tick, _, names=names: dict(enumerate(names)).get(tick, ""))
                )
        panels[0].figure.colorbar(image, ax=panels, label="accuracy")

    note = "On held-out groups." + (f" The first {SHOWN_LABELS} of {len(layers)} labels." if shown != layers else "")
    plot = Plot("Probe accuracy by layer and step", draw, note, panels=len(shown))
    return [plot, *tabulate_probes(last, "probes", "Probes at the last step")]


def tabulate_probes(metrics: dict[str, float], prefix: str, title: str) -> list[Table]:
    """Return a table of each label's best layer, among the keys under `prefix`."""
    controls = list(dict.fromkeys(key.rpartition("/")[2] for key in metrics if re.match(f"{prefix}/.*/control/", key)))
    rows = []
    for label in _layers(metrics, prefix):
        label_prefix = f"{prefix}/{label}"
        best = best_layer(metrics, prefix, label)
        keys = [f"{label_prefix}/layer_{best}/{name}" for name in ("accuracy", "f1", "auroc")]
        keys += [
            key
            if (key := f"{label_prefix}/control/{name}") in metrics
            else f"{label_prefix}/layer_{best}/control/{name}"
            for name in controls
        ]
        name = label if metrics[f"{label_prefix}/converged"] else f"{label} (not converged)"
        rows.append(
            [name, f"{metrics[f'{label_prefix}/n']:.0f}", str(best), *(with_interval(metrics, key) for key in keys)]
        )
    note = (
        "Each label's best layer, with 95% intervals. It is picked by the very accuracy shown, which flatters it; "
        f"results.json has every layer. {_CONTROLS}"
    )
    columns = ["label", "n", "layer", "accuracy", "F1", "AUROC", *(name.replace("pca_", "PCA ") for name in controls)]
    return [Table(title, columns, rows, note)] if rows else []


def describe_probes(metrics: dict[str, float]) -> list[str]:
    """Return lines for the terminal on the first few labels: each one's best layer's accuracy, and its controls."""
    lines = []
    for label in list(_layers(metrics, "probes"))[:_PRINTED_LABELS]:
        layer = best_layer(metrics, "probes", label)
        prefixes = (f"probes/{label}/control/", f"probes/{label}/layer_{layer}/control/")
        controls = [
            f"{key.rpartition('/')[2].replace('pca_', 'PCA ')} {score:.3f}"
            for key, score in metrics.items()
            if key.startswith(prefixes)
        ]
        accuracy = with_interval(metrics, f"probes/{label}/layer_{layer}/accuracy").replace("\n", " ")
        count = metrics[f"probes/{label}/n"]
        lines.append(f"Probe for {label}, best at layer {layer}: {accuracy}, n = {count:.0f}.")
        lines.append(f"  Controls: {', '.join(controls)}.")
    return lines


def best_layer(metrics: dict[str, float], prefix: str, label: str) -> int | None:
    """Return the layer at which a label's probe is the most accurate."""
    layers = _layers(metrics, prefix)[label]
    return max(layers, key=lambda candidate: metrics[f"{prefix}/{label}/layer_{candidate}/accuracy"], default=None)


def _layers(metrics: dict[str, float], prefix: str) -> dict[str, list[int]]:
    layers = defaultdict(list)
    for key in metrics:
        if match := re.fullmatch(rf"{prefix}/(.+)/layer_(\d+)/accuracy", key):
            layers[match[1]].append(int(match[2]))
    return layers
