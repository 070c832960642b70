"""Belief probes by layer, prompt and model."""

from collections.abc import Sequence
from typing import Any

from recipes.runtime.report.probes import best_layer, tabulate_probes
from recipes.runtime.report.sections import Findings, Plot, Table, with_interval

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
