"""Probes' scores by layer and by step, and beside their controls."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator

from recipes.runtime.metrics_log import MetricsLog
from recipes.runtime.report.sections import Plot, Table, draw_heat_map, with_interval

SHOWN_LABELS = 20
_PRINTED_LABELS = 4
_Rows = dict[int, dict[str, float]]  # metrics by step
_CONTROLS = (
    "Majority: the commonest class. Words: logistic regression on word counts. Permuted: the probe fitted on shuffled "
    "labels. Untrained: the probe before the first step. PCA k: on the first k principal components alone."
)


def report_probes(metrics: MetricsLog) -> list[Table | Plot]:
    """Return the plots and the table of the probes that were logged during training."""
    probed = {step: row for step, row in sorted(metrics.rows.items()) if _layers(row, "probes")}
    if not probed:
        return []
    last = probed[max(probed)]
    layers = _layers(last, "probes")
    shown = dict(list(layers.items())[:SHOWN_LABELS])
    note = "On held-out groups." + (f" The first {SHOWN_LABELS} of {len(layers)} labels." if shown != layers else "")
    ends = {f"step {step}": probed[step] for step in (min(probed), max(probed))}
    plots = [
        plot_probes_by_layer("Probe accuracy by layer, before and after", ends),
        _plot_by_step(probed, shown, note),
    ]
    has_table = all(f"probes/{label}/{key}" in last for label in layers for key in ("n", "converged"))
    return [*plots, *(tabulate_probes(last, "probes", "Probes at the last step") if has_table else ())]


def plot_probes_by_layer(title: str, surveys: dict[str, dict[str, float]]) -> Plot:
    """Plot a line for each of the named surveys' metrics, in a panel for each label."""
    *_, last = surveys.values()
    layers = dict(list(_layers(last, "probes").items())[:SHOWN_LABELS])

    def draw(panels: Any) -> None:
        panels = panels if isinstance(panels, list) else [panels]
        for axes, (label, numbers) in zip(panels, layers.items(), strict=True):
            for name, metrics in surveys.items():
                own_numbers = _layers(metrics, "probes")[label]
                accuracies = _by_layer(metrics, label, own_numbers, "accuracy")
                (line,) = axes.plot(own_numbers, accuracies, marker=".", linewidth=1, label=name)
            bounds = (_by_layer(last, label, numbers, f"accuracy_{end}") for end in ("low", "high"))
            axes.fill_between(numbers, *bounds, color=line.get_color(), alpha=0.15, linewidth=0)
            for control, style in (("majority", ":"), ("words", "--")):
                if (key := f"probes/{label}/control/{control}") in last:
                    axes.axhline(last[key], color="gray", linestyle=style, linewidth=1, label=control)
            axes.set(title=label, xlabel="layer", ylabel="accuracy" if axes is panels[0] else "")
            axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
        panels[0].figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)

    note = f"On held-out groups, for up to {SHOWN_LABELS} labels. The band is the last line's 95% interval."
    return Plot(title, draw, note, panels=len(layers))


def _plot_by_step(probed: _Rows, layers: dict[str, list[int]], note: str) -> Plot:
    def draw(panels: Any) -> None:
        panels = panels if isinstance(panels, list) else [panels]
        for axes, (label, numbers) in zip(panels, layers.items(), strict=True):
            grid = np.array([_by_layer(row, label, numbers, "accuracy") for row in probed.values()]).T
            axes.figure.colorbar(draw_heat_map(axes, grid, list(probed), numbers), location="bottom")
            axes.set(title=label, ylabel="layer" if axes is panels[0] else "")

    note = f"{note} Each label's colours span its own range of accuracies, however narrow."
    return Plot("Probe accuracy by layer and step", draw, note, panels=len(layers), height=3.8)


def _by_layer(row: dict[str, float], label: str, layers: list[int], name: str) -> list[float]:
    return [row.get(f"probes/{label}/layer_{layer}/{name}", np.nan) for layer in layers]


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
        f"the logged metrics have every layer. {_CONTROLS}"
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


def tabulate_probe_differences(names: Sequence[str], labels: Sequence[str], results: dict[str, float]) -> Table:
    """Return a table of the results of `compare_probes`, for the models of these names."""
    rows = []
    for (earlier, earlier_name), (later, later_name) in combinations(enumerate(names, 1), 2):
        differences = [with_interval(results, f"model_{later}/minus_{earlier}/{label}") for label in labels]
        rows.append([later_name, earlier_name, *differences])
    note = (
        "Paired by row, with 95% intervals that are not corrected for the number of pairs. Each half of the rows is "
        "scored at the layer that is best on the other half."
    )
    return Table("Differences in accuracy", ["this model", "less this one", *labels], rows, note)


def tabulate_probes_by_model(names: Sequence[str], labels: Sequence[str], results: dict[str, float]) -> Table:
    """Return a table of the accuracies of `compare_probes`, which no lucky layer flatters."""
    rows = [
        [name, *(with_interval(results, f"model_{number}/{label}/accuracy") for label in labels)]
        for number, name in enumerate(names, 1)
    ]
    rows.append(["words alone", *(with_interval(results, f"probes/{label}/control/words") for label in labels)])
    note = "With 95% intervals. Each half of the rows is scored at the layer that is best on the other half."
    return Table("Probe accuracy by model", ["model", *labels], rows, note)
