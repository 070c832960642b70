"""Belief probes by layer, prompt and model, and steering beside its controls."""

from collections.abc import Sequence
from itertools import product
from typing import Any, get_args

from torch import Tensor

from datamodules.beliefs.templates import Task
from modules.beliefs.scoring import Settings
from recipes.runtime.report.probes import best_layer, tabulate_probes
from recipes.runtime.report.sections import Findings, Plot, Table, with_interval

_METHODS = {"none": "", "random": "as CAA", "random_iti": "as ITI"}
_METHODS |= dict.fromkeys(["caa", "iti", "caa_best_on_test", "iti_best_on_test"], "")
_SETTINGS = ("layer", "heads", "alpha")
_LABELS = ("protagonist", "oracle")
_SPLITS = {
    "template": "No template is on both sides of a split.",
    "row": (
        "Split by row, as published, which flatters the oracle probe: each statement occurs twice with one label, so "
        "the probe has mostly seen it. For the protagonist the twin has the other label, which drives it below chance."
    ),
}


def report_probes_by_model(
    models: Sequence[tuple[str, dict[str, float]]], variations: Sequence[str], split: str
) -> Findings:
    """Return the tables and plots of each model's belief probes."""
    results = dict(models[0][1])
    sections: list[Table | Plot] = []
    rows = []
    for number, (name, metrics) in enumerate(models, 1):
        results |= {f"model_{number}/{key}": value for key, value in metrics.items() if len(models) > 1}
        sections += [_plot_layers(name, metrics, variations, split), *tabulate_probes(metrics, "probes", name)]
        for label in _LABELS:
            layer = best_layer(metrics, "probes", label)
            keys = [f"{_prefix(variation)}/{label}/layer_{layer}/accuracy" for variation in variations]
            cells = [with_interval(metrics, key) for key in (keys[0], f"probes/{label}/control/words")]
            rows.append([name, label, str(layer), *cells, *(f"{metrics[key]:.3f}" for key in keys[1:])])
    note = f"At the layer that is best on the original prompt, which flatters it. Chance is 0.5. {_SPLITS[split]}"
    columns = [
        "model",
        "label",
        "layer",
        "accuracy",
        "words alone",
        *(variation.replace("_", " ") for variation in variations[1:]),
    ]
    summary = Table(f"Probe accuracy, split by {split}", columns, rows, note)
    brief = Table(summary.title, columns[:5], [row[:5] for row in rows])
    return Findings(brief, [summary, *([_plot_sizes(models)] if len(models) > 1 else []), *sections], results=results)


def report_steering(results: dict[str, float], val: Tensor, settings: Settings) -> Findings:
    """Return the tables and plots of CAA and ITI beside their controls."""
    rows = []
    for task, name in product(get_args(Task), _METHODS):
        prefix = f"steer/{name}/{task}"
        setting = ", ".join(
            f"{key} {results[f'{prefix}/{key}']:g}" for key in _SETTINGS if f"{prefix}/{key}" in results
        )
        cells = [with_interval(results, f"{prefix}/{key}") for key in ("true", "false", "both", "gain", "first_option")]
        rows.append(
            [task.replace("_", " "), name.removesuffix("_iti").replace("_", " "), _METHODS[name] or setting, *cells]
        )
    note = (
        "Right on true beliefs, false ones and both, and the gain in both over none. Means over both option orders, "
        "with 95% intervals over templates. Chance is 0.5, and 0.25 for both; "
        "always the same letter gives 0.5 and 0. Best on test picks each cell's setting by the very score shown, as "
        "the paper seems to, which flatters it."
    )
    table = Table("Steering", ["task", "method", "setting", "true", "false", "both", "gain", "answers a"], rows, note)
    brief = [[cell.split("\n")[0] for cell in row] for row in rows if "best" not in row[1]]
    return Findings(Table(table.title, table.columns, brief), [table, _plot_sweep(val, settings)], results=results)


def _prefix(variation: str) -> str:
    return "probes" if variation == "original" else f"{variation}/probes"


def _plot_layers(name: str, results: dict[str, float], variations: Sequence[str], split: str) -> Plot:
    def series(prefix: str, end: str) -> list[float]:
        return [value for key, value in results.items() if key.startswith(f"{prefix}/layer_") and key.endswith(end)]

    def draw(panels: Any) -> None:
        for axes, label in zip(panels, _LABELS, strict=True):
            for variation in variations:
                axes.plot(
                    series(f"{_prefix(variation)}/{label}", "/accuracy"),
                    ".-",
                    label=variation.replace("_", " "),
                    linewidth=1,
                )
            axes.plot(series(f"probes/{label}", "/permuted"), ":", color="gray", label="permuted")
            axes.axhline(results[f"probes/{label}/control/words"], color="k", linestyle="--", label="words alone")
            axes.set(title=label, xlabel="layer", ylim=(0, 1))
        axes.figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=7, fontsize=8)

    return Plot(f"{name}: accuracy by layer", draw, _SPLITS[split], panels=2)


def _plot_sizes(models: Sequence[tuple[str, dict[str, float]]]) -> Plot:
    def draw(panels: Any) -> None:
        for axes, label in zip(panels, _LABELS, strict=True):
            for name, model_metrics in models:
                value, low, high = (
                    model_metrics[f"probes/{label}/layer_{best_layer(model_metrics, 'probes', label)}/accuracy{suffix}"]
                    for suffix in ("", "_low", "_high")
                )
                axes.errorbar(
                    model_metrics["parameters"],
                    value,
                    [[max(0, value - low)], [max(0, high - value)]],
                    fmt="o",
                    label=name,
                )
            axes.set(title=label, xlabel="parameters", xscale="log", ylim=(0, 1))
        axes.figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, fontsize=8)

    return Plot("The best layer's accuracy against size", draw, panels=2)


def _plot_sweep(val: Tensor, settings: Settings) -> Plot:
    def draw(panels: Any) -> None:
        both = val.all(3).float().mean((1, 2, 3)).tolist()
        for axes, (kind, key) in zip(panels, {"caa": "layer", "iti": "heads"}.items(), strict=True):
            points = [
                (hyperparameters["alpha"], hyperparameters[key], both[number])
                for number, (name, hyperparameters) in enumerate(settings, 1)
                if name == kind
            ]
            for alpha in dict.fromkeys(point[0] for point in points):
                axes.plot(
                    *zip(*(point[1:] for point in points if point[0] == alpha), strict=True),
                    ".-",
                    label=f"strength {alpha:g}",
                )
            axes.axhline(both[0], color="k", linestyle="--", label="unsteered")
            axes.set(title=kind.upper(), xlabel=key, ylabel="both right")
            axes.locator_params(axis="x", integer=True, min_n_ticks=1)
            axes.legend(fontsize=8)

    return Plot("The sweep on validation templates", draw, panels=2)
