"""The annealing study's arms, side by side."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from modules.anneal.comparison import BASE, LEAST_SEEDS, OTHER_SHARPNESS, TOP, ArmComparison, Trial
from recipes.runtime.report.intervals import format_interval
from recipes.runtime.report.sections import Findings, Plot, Table, with_interval

_TRAINING = {
    "sft/val/loss": "SFT loss",
    "val/reward_start": "reward at the start",
    "val/reward_gain": "gain",
    "val/kl": "KL",
    "val/length": "tokens",
    "val/unfinished": "cut",
    "val/unanswered": "no final answer",
}
_DPO_TRAINING = {
    "sft/val/loss": "SFT loss",
    "val/accuracy": "accuracy of the implicit reward",
    "val/control/untuned": "likelier at the start",
    "val/chosen/log_prob_change": "change in log p, chosen",
    "val/rejected/log_prob_change": "rejected",
    "val/replies/length": "tokens",
}


def report_arm(arm: str, results: dict[str, float]) -> Findings:
    """Return the table of one arm's training."""
    table = _training(
        {arm: results}, {key.removeprefix("reward/"): value for key, value in results.items() if "reward/val" in key}
    )
    return Findings(table, [table], results=results)


def report_arms(comparison: ArmComparison, benchmarks: Sequence[str], reward: dict[str, float]) -> Findings:
    """Return the tables and plots that set the arms side by side."""
    arms = comparison.means
    sharpness = _sharpness(arms, comparison.trials)
    sections: list[Table | Plot] = [sharpness]
    if comparison.differences:
        sections.append(_differences(comparison.differences))
    if all(trial.landscape.size for trials in comparison.trials.values() for trial in trials):
        sections.append(_landscapes([trials[0] for trials in comparison.trials.values()]))
    sections.append(_benchmarks(arms, benchmarks))
    if comparison.differences:
        sections.append(_benchmark_differences(comparison.differences, benchmarks))
    sections.append(_training({arm: metrics for arm, metrics in arms.items() if arm != BASE}, reward))
    results = comparison.results() | {f"reward/{key}": value for key, value in reward.items()}
    return Findings(sharpness, sections, results=results)


def _range(metrics: dict[str, float], key: str) -> str:
    return format_interval(metrics[f"{key}_low"], metrics[f"{key}_high"], 4, "g") if f"{key}_low" in metrics else ""


def _value(metrics: dict[str, float], key: str) -> str:
    return f"{metrics[key]:.4g}" if key in metrics else ""


def _sharpness(arms: dict[str, dict[str, float]], trials: dict[str, list[Trial]]) -> Table:
    rows = []
    for arm, metrics in arms.items():
        settled = all(value == 1 for key, value in metrics.items() if key.endswith("converged"))
        seeds = ", ".join(f"{trial.results[TOP]:.4g}" for trial in trials[arm])
        cells = [f"{metrics[TOP]:.4g}", _range(metrics, TOP), seeds, f"{metrics['curvature/loss']:.3f}"]
        native = metrics.get("curvature/own/lambda_max", metrics[TOP])
        others = [_value(metrics, f"curvature/{name}") for name in OTHER_SHARPNESS]
        rows.append([arm if settled else f"{arm} (not converged)", *cells, f"{native:.4g}", *others])
    first = arms[BASE]
    note = (
        f"On merged weights, in the same {first['curvature/parameters']:,.0f} parameters, for the loss on the same "
        f"{first['curvature/rows']:.0f} held-out answers without traces. Arms that reason first do not expect "
        "those, as their loss shows. An arm's own format is a different loss for each. The critical sharpness is "
        "along the gradient, and is absent where no step along that raises the loss. The trace takes "
        "--curvature.trace_samples, with the same random vectors for every arm."
    )
    columns = ["arm", "top eigenvalue", "95% over batches", "by seed", "loss", "on its own format"]
    return Table("Sharpness", [*columns, "critical sharpness", "trace"], rows, note)


def _differences(differences: dict[tuple[str, str], dict[str, float]]) -> Table:
    rows = []
    for (later, earlier), metrics in differences.items():
        verdicts: dict[float | None, str] = {
            1: f"{earlier} is flatter",
            -1: f"{later} is flatter",
            0: "no ordering",
            None: "too few seeds or batches",
        }
        ranges = [_range(metrics, key) for key in ("lambda_max", "lambda_max_seeds")]
        others = [f"{_value(metrics, name)}\n{_range(metrics, name)}".strip() for name in OTHER_SHARPNESS]
        verdict = verdicts[metrics.get("ordered")]
        rows.append([f"{later} - {earlier}", _value(metrics, "lambda_max"), *ranges, verdict, *others])
    note = (
        f"An ordering takes {LEAST_SEEDS} seeds, and both intervals on one side of 0. A difference smaller than half "
        "an interval's width could not have been seen. The intervals are not corrected for the number of pairs, and "
        "those of the last two columns are over seeds."
    )
    columns = ["arms", "top eigenvalue", "95% over batches", "95% over seeds", "verdict"]
    return Table("Paired differences in sharpness", [*columns, "critical sharpness", "trace"], rows, note)


def _benchmark_differences(differences: dict[tuple[str, str], dict[str, float]], names: Sequence[str]) -> Table:
    scores = {"accuracy": "accuracy", "log_prob": "log p"}
    columns = {f"{name}/{key}": f"{name}: {title}" for name in names for key, title in scores.items()}
    rows = [
        [f"{later} - {earlier}", *(with_interval(metrics, key) for key in columns)]
        for (later, earlier), metrics in differences.items()
    ]
    note = "With 95% intervals, paired by item. They leave out the spread between seeds."
    return Table("Paired differences on the benchmarks", ["arms", *columns.values()], rows, note)


def _landscapes(trials: Sequence[Trial]) -> Plot:
    def draw(panels: Any) -> None:
        rises = [trial.landscape[:, 2] - trial.results["curvature/loss"] for trial in trials]
        levels = np.linspace(min(map(min, rises)), max(map(max, rises)) + 1e-9, 16)
        for axes, trial, rise in zip(panels, trials, rises, strict=True):
            offsets = np.unique(trial.landscape[:, 0])
            shown = axes.contourf(offsets, offsets, rise.reshape(len(offsets), -1).T, levels)
            axes.set(title=trial.arm, aspect="equal")
            axes.tick_params(labelsize=7)
            axes.label_outer()
        axes.figure.colorbar(shown, ax=panels, label="rise in loss", format="%.2g", shrink=0.8)

    note = "The first seed's, along each arm's top two eigenvectors, over the same distances and on one colour scale."
    return Plot("Loss landscapes", draw, note, panels=len(trials), height=2.1)


def _benchmarks(arms: dict[str, dict[str, float]], names: Sequence[str]) -> Table:
    def cell(metrics: dict[str, float], name: str) -> str:
        score = with_interval(metrics, f"{name}/accuracy").replace("\n", " ")
        details = {"log_prob": "log p", "commonest_choice": "one option", "unparsed": "unparsed"}
        shown = [
            f"{title} {metrics[f'{name}/{key}']:.2f}" for key, title in details.items() if f"{name}/{key}" in metrics
        ]
        return f"{score}\n{', '.join(shown)}"

    rows = [[arm, *(cell(arm_metrics, name) for name in names)] for arm, arm_metrics in arms.items()]
    for title, key in {"chance": "chance", "majority": "control/majority", "items": "n"}.items():
        rows.append([title, *(f"{round(arms[BASE][f'{name}/{key}'], 3):g}" for name in names)])
    note = "Means over seeds, with 95% intervals over items. One option is the share of the commonest choice."
    return Table("Benchmarks", ["arm", *(name.replace("builtin", "built-in, synthetic") for name in names)], rows, note)


def _training(arms: dict[str, dict[str, float]], reward: dict[str, float]) -> Table:
    columns = _DPO_TRAINING if any("val/likelier" in metrics for metrics in arms.values()) else _TRAINING
    rows = [[arm, *(with_interval(metrics, key) for key in columns)] for arm, metrics in arms.items()]
    note = (
        "On validation prompts. The reward sees only the final answer. Cut and no final answer are shares of replies."
    )
    if columns is _DPO_TRAINING:
        note = "On validation pairs, whose sides have one trace and differ in the final answer."
    if "val/accuracy" in reward:
        note += (
            f" The reward model prefers the right answer in {reward['val/accuracy']:.3f} of {reward['val/n']:.0f} "
            f"held-out pairs, and the longer one wins in {reward['val/control/longer']:.3f}."
        )
    return Table("Training", ["arm", *columns.values()], rows, note)
