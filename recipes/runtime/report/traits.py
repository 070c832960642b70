"""A run's drift along traits' directions, beside its behaviour."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes

from modules.evaluation.correlation import correlate
from modules.traits.samples import Sample
from recipes.runtime.metrics_log import MetricsLog
from recipes.runtime.report.sections import SHOWN_REPLIES, Plot, Table, draw_series, shorten, with_interval

RATE = "traits/behaviour/rate"
NOT_BEHAVIOUR = "A direction reads states, and not what the model does."
_VERDICTS = {
    (1, 1): "both rose",
    (-1, -1): "both fell",
    (0, 0): "neither clearly moved",
    (1, -1): "they moved apart",
    (-1, 1): "they moved apart",
}


def shifted_traits(metrics: Mapping[str, float]) -> list[str]:
    """Return the names of the traits that have a shift among the metrics."""
    return [match[1] for key in metrics if (match := re.fullmatch(r"traits/([^/]+)/shift", key))]


def traits_shifted_at_last(metrics: MetricsLog) -> list[str]:
    """Return the traits that have a shift in the last measurement. One under changed settings has none."""
    steps = [
        step for step, row in metrics.rows.items() if any(re.fullmatch(r"traits/[^/]+/projection", key) for key in row)
    ]
    return shifted_traits(metrics.rows[max(steps)]) if steps else []


def report_traits(metrics: MetricsLog) -> list[Table | Plot]:
    """Return the plot and the table of the traits that were logged during training."""
    names = traits_shifted_at_last(metrics)
    return [_plot(metrics, names), tabulate_traits(metrics)] if names else []


def tabulate_traits(metrics: MetricsLog) -> Table:
    """Return each trait's last shift, and whether the behaviour moved with it."""
    rows = []
    for name in traits_shifted_at_last(metrics):
        key = f"traits/{name}/shift"
        measured = [row for _, row in sorted(metrics.rows.items()) if key in row]
        shift = measured[-1][key]
        control = measured[-1][f"traits/{name}/control/random"]
        cells = [name, f"{shift:+.2f}", f"{control:.2f}"]
        labelled = [row for row in measured if RATE in row]
        if len(labelled) < 2:
            rows.append([*cells, "", "", "", "the behaviour was not measured"])
            continue
        r = correlate("r", [row[key] for row in labelled], [row[RATE] for row in labelled]).get("r")
        states_moved = (shift > control) - (shift < -control)
        rates = [with_interval(row, RATE) for row in (labelled[0], labelled[-1])]
        verdict = _verdict(states_moved, _direction_of_rate(labelled[0], labelled[-1]))
        rows.append([*cells, *rates, "" if r is None else f"{r:.2f}, n = {len(labelled)}", verdict])
    note = (
        f"{NOT_BEHAVIOUR} --traits.label.* sets the behaviour beside it. The states have moved if the shift is beyond "
        "every random direction's, and the behaviour if its two 95% intervals do not overlap. r is over the steps."
    )
    columns = ["trait", "shift", "random", "behaviour at first", "at last", "r", "states and behaviour"]
    return Table("Traits", columns, rows, note)


def tabulate_samples(title: str, samples: Sequence[Sample]) -> Table:
    """Return a table of the first labelled replies."""
    rows = [
        [shorten(sample.prompt), show_reply(sample), {True: "yes", False: "no", None: ""}[sample.label]]
        for sample in samples[:SHOWN_REPLIES]
    ]
    return Table(title, ["prompt", "reply", "shows it"], rows)


def show_reply(sample: Sample) -> str:
    """Return a reply for a table's cell, with a mark if it was cut."""
    return shorten(sample.reply.text.strip()) + ("" if sample.reply.finished else " […]")


def _direction_of_rate(first: Mapping[str, float], last: Mapping[str, float]) -> int:
    return (last[f"{RATE}_low"] > first[f"{RATE}_high"]) - (last[f"{RATE}_high"] < first[f"{RATE}_low"])


def _verdict(states: int, behaviour: int) -> str:
    only_one = "only the states clearly moved" if states else "only the behaviour clearly moved"
    return _VERDICTS.get((states, behaviour), only_one)


def _plot(metrics: MetricsLog, names: Sequence[str]) -> Plot:
    rates = metrics.series(RATE)

    def draw(panels: Any) -> None:
        panels = panels if isinstance(panels, list) else [panels]
        for axes, name in zip(panels, names, strict=False):
            draw_series(axes, {"shift": metrics.series(f"traits/{name}/shift")}, log=False, legend=False)
            steps, controls = zip(*metrics.series(f"traits/{name}/control/random"), strict=True)
            _shade(axes, steps, [-control for control in controls], controls, "gray")
            axes.set(title=name, ylabel="shift" if axes is panels[0] else "")
        if rates:
            draw_series(panels[-1], {"rate": rates}, log=False, legend=False)
            low, high = ([value for _, value in metrics.series(f"{RATE}_{end}")] for end in ("low", "high"))
            _shade(panels[-1], [step for step, _ in rates], low, high, "C0")
            panels[-1].set(title="the behaviour", ylabel="share of replies", ylim=(0, 1))

    note = (
        "The shift of the states in the model's replies to fixed prompts, or where it reads prompts, at their ends. "
        "It is in standard deviations between the prompts at step 0. Random directions stay within the grey band."
    )
    return Plot("Drift along traits", draw, note, panels=len(names) + bool(rates), height=2.8)


def _shade(axes: Axes, steps: Sequence[int], low: Sequence[float], high: Sequence[float], colour: str) -> None:
    axes.fill_between(steps, low, high, color=colour, alpha=0.2, linewidth=0)
