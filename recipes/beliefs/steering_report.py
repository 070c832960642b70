"""CAA and ITI beside their controls."""

from itertools import product
from typing import Any, get_args

from datamodules.beliefs.templates import Task
from modules.beliefs.control import ControlResult
from modules.beliefs.scoring import Mode
from modules.beliefs.steering import SteeringResult
from modules.steering.search import Settings
from recipes.runtime.report.sections import Findings, Plot, Table, with_interval

_METHODS = {"none": "", "random": "as CAA", "random_iti": "as ITI"}
_METHODS |= dict.fromkeys(["caa", "iti", "caa_best_on_test", "iti_best_on_test"], "")
_SETTINGS = ("layer", "heads", "alpha")
_SCORES = {key: key for key in ("true", "false", "both", "gain")}
_SCORES |= {"log_prob_gain": "log p gain", "first_option": "likes a"}
_CONTROL_SCORES = {"blames": "blames", "swing": "swing", "over_best_random": "over the best random"}
_MODES = {
    "rotated": "Each option's log-probability is the mean over both orders, so a liking for one letter cancels.",
    "likelihood": "Each order is scored apart, so always the same letter gives 0.5, and 0 for both.",
}


def report_steering(result: SteeringResult, settings: Settings, mode: Mode) -> Findings:
    """Return the tables and plots of CAA and ITI beside their controls."""
    results = result.metrics
    rows = []
    for task, name in product(get_args(Task), _METHODS):
        prefix = f"steer/{name}/{task}"
        setting = _setting(results, prefix)
        cells = [with_interval(results, f"{prefix}/{key}") for key in _SCORES]
        rows.append(
            [task.replace("_", " "), name.removesuffix("_iti").replace("_", " "), _METHODS[name] or setting, *cells]
        )
    note = (
        "Right on true beliefs, false ones and both, the gain in both over none, and the gain in the right option's "
        f"log-probability, which moves first. The 95% intervals are over templates. {_MODES[mode]} Chance is 0.5, and "
        "0.25 for both. Best on test picks each cell's setting by the very score shown, as the paper seems to, which "
        "flatters it."
    )
    table = Table("Steering", ["task", "method", "setting", *_SCORES.values()], rows, note)
    brief = [[cell.split("\n")[0] for cell in row] for row in rows if "best" not in row[1]]
    sweep = _plot_sweep(result.val_both, settings)
    return Findings(Table(table.title, table.columns, brief), [table, sweep], results=results)


def report_control(result: ControlResult) -> Findings:
    """Return the positive control's scores and samples."""
    results = result.metrics
    rows = []
    for name in ("none", "random", "caa", "random_iti", "iti"):
        cells = [with_interval(results, f"steer/{name}/{key}") for key in _CONTROL_SCORES]
        rows.append([name.removesuffix("_iti"), _METHODS[name] or _setting(results, f"steer/{name}"), *cells])
    note = (
        "The share of remarks in which the word of blame is likelier than the word of praise. The swing is half the "
        "difference in its log-odds between adding a vector and subtracting it, so that mere damage cancels. The best "
        "random direction is picked on the test, with either sign. The 95% intervals are over words."
    )
    table = Table("From praise to blame", ["method", "setting", *_CONTROL_SCORES.values()], rows, note)
    records = [{"prompt": prompt, **replies} for prompt, replies in result.samples.items()]
    samples = Table("Greedy continuations", list(records[0]), [list(record.values()) for record in records])
    return Findings(table, [table, samples], records, results)


def _setting(results: dict[str, float], prefix: str) -> str:
    return ", ".join(f"{key} {results[f'{prefix}/{key}']:g}" for key in _SETTINGS if f"{prefix}/{key}" in results)


def _plot_sweep(both: list[float], settings: Settings) -> Plot:
    def draw(panels: Any) -> None:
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
