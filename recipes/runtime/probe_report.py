"""Probes' scores as heat maps of layer by step, and beside their controls."""

import re
from collections import defaultdict
from typing import Any

import numpy as np
from matplotlib.ticker import FuncFormatter, MaxNLocator

from recipes.runtime.metrics_log import MetricsLog
from recipes.runtime.report import Plot, Table

SHOWN_LABELS = 20
_ACCURACY = re.compile(r"probes/(.+)/layer_(\d+)/accuracy")
_CONTROLS = (
    "Majority: the commonest class. Words: logistic regression on word counts. Permuted: the probe fitted on shuffled "
    "labels. Untrained: the probe before the first step. PCA k: on the first k principal components alone."
)


def report_probes(metrics: MetricsLog) -> list[Table | Plot]:
    probed = {step: row for step, row in sorted(metrics.rows.items()) if any(map(_ACCURACY.fullmatch, row))}
    if not probed:
        return []
    last, layers = probed[max(probed)], defaultdict(list)
    for key in filter(None, map(_ACCURACY.fullmatch, last)):
        layers[key[1]].append(int(key[2]))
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
    return [Plot("Probe accuracy by layer and step", draw, note, panels=len(shown)), _best_layers(last, layers)]


def _best_layers(figures: dict[str, float], layers: dict[str, list[int]]) -> Table:
    controls = list(dict.fromkeys(key.rpartition("/")[2] for key in figures if re.match("probes/.*/control/", key)))
    rows = []
    for label, own in layers.items():
        best = max(own, key=lambda n: figures[f"probes/{label}/layer_{n}/accuracy"])
        prefixes = (f"probes/{label}/", f"probes/{label}/layer_{best}/")
        found = {key.removeprefix(prefix): value for prefix in prefixes for key, value in figures.items()}
        scores = [
            f"{found[name]:.3f}\n({found[f'{name}_low']:.2f} to {found[f'{name}_high']:.2f})" if name in found else ""
            for name in ("accuracy", "f1", "auroc")
        ]
        beside = [f"{found[key]:.3f}" if (key := f"control/{name}") in found else "" for name in controls]
        rows.append(
            [
                label + ("" if found["converged"] else " (not converged)"),
                f"{found['n']:.0f}",
                str(best),
                *scores,
                *beside,
            ]
        )
    note = (
        "At the last step, with 95% intervals. The layer is picked by the very accuracy shown, which flatters it; "
        f"results.json has every layer. {_CONTROLS}"
    )
    columns = ["label", "n", "layer", "accuracy", "F1", "AUROC", *(name.replace("pca_", "PCA ") for name in controls)]
    return Table("Each label's best layer", columns, rows, note)
