"""Belief probes by layer, prompt and model."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from modules.evaluation.by_model import merge_by_model
from modules.probing import Survey
from modules.probing.comparison import compare_probes
from recipes.runtime.report.probes import (
    best_layer,
    tabulate_probe_differences,
    tabulate_probes,
    tabulate_probes_by_model,
)
from recipes.runtime.report.sections import Findings, Plot, Table, with_interval

_LABELS = ("protagonist", "oracle")
_SPLITS = {
    "template": "No template is on both sides of a split.",
    "row": (
        "Split by row, as published, which flatters the oracle probe: each statement occurs twice with one label, so "
        "the probe has mostly seen it. For the protagonist the twin has the other label, which drives it below chance."
    ),
}


def report_probes_by_model(models: Sequence[tuple[str, Survey]], variations: Sequence[str], split: str) -> Findings:
    """Return the tables and plots of each model's belief probes."""
    results = merge_by_model([survey.results for _, survey in models])
    sections: list[Table | Plot] = []
    rows = []
    for name, survey in models:
        metrics = survey.results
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
    summary = Table(f"Probe accuracy at the best layer, split by {split}", columns, rows, note)
    brief = Table(summary.title, columns[:5], [row[:5] for row in rows])
    if len(models) == 1:
        return Findings(brief, [summary, *sections], results=results)
    results |= compare_probes([survey.hits for _, survey in models])
    names = [name for name, _ in models]
    fair = replace(tabulate_probes_by_model(names, _LABELS, results), title=f"Probe accuracy, split by {split}")
    differences = tabulate_probe_differences(names, _LABELS, results)
    sections = [_plot_models(names, results), fair, differences, summary, *sections]
    return Findings(fair, sections, results=results, further_summaries=[differences])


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


def _plot_models(names: Sequence[str], results: dict[str, float]) -> Plot:
    def draw(panels: Any) -> None:
        numbers = range(1, len(names) + 1)
        for axes, label in zip(panels, _LABELS, strict=True):
            for number in numbers:
                key = f"model_{number}/{label}/accuracy"
                axes.plot([results[f"{key}_low"], results[f"{key}_high"]], [number, number], color="C0")
                axes.plot(results[key], number, "o", color="C0")
            axes.axvline(results[f"probes/{label}/control/words"], color="k", linestyle="--", label="words alone")
            titles = [
                f"{name}\n{results[f'model_{number}/parameters']:,.0f} weights" for number, name in enumerate(names, 1)
            ]
            axes.set_yticks(numbers, titles, fontsize=8)
            axes.set(title=label, xlabel="accuracy", xlim=(0, 1), ylim=(len(names) + 0.5, 0.5))
            axes.label_outer()
        axes.legend(fontsize=8)

    note = "With 95% intervals. Each half of the rows is scored at the layer that is best on the other half."
    return Plot("Belief probes by model", draw, note, panels=2, height=1.5 + 0.45 * len(names))
