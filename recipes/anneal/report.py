"""The annealing study's arms, side by side."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np

from modules.anneal.comparison import LEAST_SEEDS, TOP, Trial, average_trials, compare_curvature
from modules.evaluation.intervals import SampleSize, wilson_interval
from recipes.runtime.report.intervals import format_interval
from recipes.runtime.report.sections import Findings, Plot, Table

BASE = "untuned"
_TRAINING = {
    "sft/val/loss": "SFT loss",
    "val/reward_start": "reward before PPO",
    "val/reward": "reward",
    "val/kl": "KL",
    "val/length": "tokens",
    "val/unfinished": "cut",
    "val/unanswered": "no final answer",
}


def report_arm(arm: str, results: dict[str, float]) -> Findings:
    table = _training(
        {arm: results}, {key.removeprefix("reward/"): x for key, x in results.items() if "reward/val" in key}
    )
    return Findings(table, [table], results=results)


def report_arms(trials: Sequence[Trial], benchmarks: Sequence[str], reward: dict[str, float]) -> Findings:
    by_arm = defaultdict(list)
    for trial in trials:
        by_arm[trial.arm].append(trial)
    arms = {arm: average_trials(own) for arm, own in by_arm.items()}
    trained = [arm for arm in arms if arm != BASE]
    gaps = {(a, b): compare_curvature(by_arm[a], by_arm[b]) for b, a in combinations(trained, 2)}
    results = {f"{arm}/{key}": value for arm, own in arms.items() for key, value in own.items()}
    results |= {f"{a}/minus_{b}/{key}": value for (a, b), own in gaps.items() for key, value in own.items()}
    results |= {
        f"{x.arm}/seed_{x.seed}/{key}": value for x in trials if x.arm != BASE for key, value in x.results.items()
    }
    results |= {f"reward/{key}": value for key, value in reward.items()}
    sections: list[Table | Plot] = [sharpness := _sharpness(arms, by_arm), *([_gaps(gaps)] if gaps else [])]
    if all(each.landscape.size for each in trials):
        sections.append(_landscapes([own[0] for own in by_arm.values()]))
    sections += [_benchmarks(arms, benchmarks), _training({arm: arms[arm] for arm in trained}, reward)]
    return Findings(sharpness, sections, results=results)


def _range(figures: dict[str, float], key: str) -> str:
    return format_interval(figures[f"{key}_low"], figures[f"{key}_high"], 4, "g") if f"{key}_low" in figures else ""


def _sharpness(arms: dict[str, dict[str, float]], trials: dict[str, list[Trial]]) -> Table:
    rows = []
    for arm, own in arms.items():
        settled = all(value == 1 for key, value in own.items() if key.endswith("converged"))
        seeds = ", ".join(f"{each.results[TOP]:.4g}" for each in trials[arm])
        cells = [f"{own[TOP]:.4g}", _range(own, TOP), seeds, f"{own['curvature/loss']:.3f}"]
        native = own.get("curvature/own/lambda_max", own[TOP])
        rows.append([arm if settled else f"{arm} (not converged)", *cells, f"{native:.4g}"])
    first = arms[BASE]
    note = (
        f"On merged weights, in the same {first['curvature/parameters']:,.0f} parameters, for the loss on the same "
        f"{first['curvature/rows']:.0f} held-out answers without traces. Arms that reason first do not expect "
        "those, as their loss shows. The last column is on each arm's own format, which is a different loss for each."
    )
    return Table(
        "Top eigenvalue", ["arm", "mean", "95% over batches", "by seed", "loss", "on its own format"], rows, note
    )


def _gaps(gaps: dict[tuple[str, str], dict[str, float]]) -> Table:
    rows = []
    for (a, b), own in gaps.items():
        verdicts = {1: f"{b} is flatter", -1: f"{a} is flatter", 0: "no ordering", None: "too few seeds or batches"}
        ranges = [_range(own, key) for key in ("lambda_max", "lambda_max_seeds")]
        rows.append([f"{a} - {b}", f"{own['lambda_max']:.4g}", *ranges, verdicts[own.get("ordered")]])  # type: ignore[index]
    note = f"An ordering takes {LEAST_SEEDS} seeds, and both intervals on one side of 0. "
    note += "They are not corrected for the number of pairs."
    return Table(
        "Paired differences", ["arms", "difference", "95% over batches", "95% over seeds", "verdict"], rows, note
    )


def _landscapes(trials: Sequence[Trial]) -> Plot:
    def draw(panels: Any) -> None:
        rises = [each.landscape[:, 2] - each.results["curvature/loss"] for each in trials]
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
    def cell(own: dict[str, float], name: str) -> str:
        items = own[f"{name}/n"]  # the seeds share them, so more seeds are not more trials
        accuracy = wilson_interval(own[f"{name}/accuracy"], math.inf, SampleSize(items, items))
        score = f"{accuracy.value:.3f} ({format_interval(accuracy.low, accuracy.high)})"
        return f"{score}\none letter {own[f'{name}/commonest_choice']:.2f}, unparsed {own[f'{name}/unparsed']:.2f}"

    rows = [[arm, *(cell(own, name) for name in names)] for arm, own in arms.items()]
    for title, key in {"chance": "chance", "majority": "control/majority", "items": "n"}.items():
        rows.append([title, *(f"{round(arms[BASE][f'{name}/{key}'], 3):g}" for name in names)])
    note = "Means over seeds, with 95% intervals over items. One letter is the share of the commonest choice."
    return Table("Benchmarks", ["arm", *(name.replace("builtin", "built-in, synthetic") for name in names)], rows, note)


def _training(arms: dict[str, dict[str, float]], reward: dict[str, float]) -> Table:
    rows = [[arm, *(f"{own[key]:.3f}" if key in own else "" for key in _TRAINING)] for arm, own in arms.items()]
    note = (
        "On validation prompts. The reward sees only the final answer. Cut and no final answer are shares of replies."
    )
    if "val/accuracy" in reward:
        note += (
            f" The reward model prefers the right answer in {reward['val/accuracy']:.3f} of {reward['val/n']:.0f} "
            f"held-out pairs, and the longer one wins in {reward['val/control/longer']:.3f}."
        )
    return Table("Training", ["arm", *_TRAINING.values()], rows, note)
