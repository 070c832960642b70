"""Runs side by side: their settings, their differences and their curves."""

import json
import re
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from modules.evaluation.correlation import correlate
from recipes.compare.differences import compare_pools
from recipes.compare.pools import Pool
from recipes.compare.stored_run import TRAITS_DIGEST
from recipes.runtime.report.sections import Findings, Plot, Table, shorten
from recipes.runtime.report.traits import NOT_BEHAVIOUR, RATE, shifted_traits

_CURVES = re.compile(r"(train|val)/(loss|reward|kl|accuracy)|curvature/lambda_max|traits/[^/]+/(shift|rate)")
_HEADLINES = re.compile(
    r"(val|test)/(loss|accuracy|reward|kl|valid)|curvature/lambda_max|traits/[^/]+/(shift|control/random|rate|n)"
)
_CURVES_ACROSS = 3
_OTHER_MEASURES = (
    "The runs have other vectors, prompts, rules or limits in --traits.*, so their shifts are not correlated."
)


def report_comparison(pools: Sequence[Pool]) -> Findings:
    """Return the tables and plots that set the pools side by side."""
    results, differences = compare_pools(pools)
    settings = _tabulate_settings(pools)
    tables = [table for table in (differences, _tabulate_results(pools)) if table.rows]
    measured_alike = len({pool.settings[TRAITS_DIGEST] for pool in pools if TRAITS_DIGEST in pool.settings}) <= 1
    trait_results, trait_plots = _traits(pools) if measured_alike else ({}, [])
    if not measured_alike:
        tables.append(Table("Traits", [""], [[_OTHER_MEASURES]]))
    sections: list[Table | Plot] = [settings, *tables, *_plot_curves(pools), *trait_plots]
    correlations = [Table(plot.title, [""], [[plot.note]]) for plot in trait_plots]
    return Findings(settings, sections, None, results | trait_results, [*tables, *correlations])


def _tabulate_settings(pools: Sequence[Pool]) -> Table:
    rows = []
    for name in dict.fromkeys(name for pool in pools for name in pool.settings):
        values = [pool.settings.get(name) for pool in pools]
        if any(value != values[0] for value in values):
            rows.append([name, *map(_show_setting, values)])
    rows.append(["runs", *("\n".join(run.name for run in pool.runs) for pool in pools)])
    note = "Runs that differ only by their seed are pooled."
    return Table("The settings that differ", ["", *(pool.title for pool in pools)], rows, note)


def _show_setting(value: Any) -> str:
    return "" if value is None else shorten(value if isinstance(value, str) else json.dumps(value, default=str))


def _tabulate_results(pools: Sequence[Pool]) -> Table:
    keys = dict.fromkeys(key for pool in pools for run in pool.runs for key in run.results if _HEADLINES.fullmatch(key))
    rows = []
    for key in keys:
        by_pool = [[run.results[key] for run in pool.runs if key in run.results] for pool in pools]
        rows.append([key, *map(_show_over_seeds, by_pool)])
    note = "As each run reported them, on its own rows. With several seeds, their mean and then each one's."
    if any(key.endswith("control/random") for key in keys):
        note += " On its own, a shift means something only beyond the random directions'."
    return Table("Results", ["", *(pool.title for pool in pools)], rows, note)


def _show_over_seeds(values: Sequence[float]) -> str:
    by_seed = ", ".join(f"{value:.3g}" for value in values)
    return f"{fmean(values):.4g}\n({by_seed})" if len(values) > 1 else "".join(f"{value:.4g}" for value in values)


def _plot_curves(pools: Sequence[Pool]) -> list[Plot]:
    logged = (key for pool in pools for run in pool.runs for key in run.metrics.latest())
    keys = list(dict.fromkeys(filter(_CURVES.fullmatch, logged)))
    return [_overlay(pools, keys[start : start + _CURVES_ACROSS]) for start in range(0, len(keys), _CURVES_ACROSS)]


def _overlay(pools: Sequence[Pool], keys: Sequence[str]) -> Plot:
    def draw(panels: Any) -> None:
        panels = panels if isinstance(panels, list) else [panels]
        lines = {}
        for axes, key in zip(panels, keys, strict=True):
            for number, pool in enumerate(pools):
                for points in filter(None, (run.metrics.series(key) for run in pool.runs)):
                    style: dict[str, Any] = {"marker": "." if len(points) < 30 else "", "linewidth": 1}
                    [lines[pool.title]] = axes.plot(*zip(*points, strict=True), color=f"C{number}", **style)
            axes.set(title=key, xlabel="step")
            axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
        panels[0].figure.legend(list(lines.values()), list(lines), loc="outside lower center", ncols=4)

    return Plot(", ".join(keys), draw, "One line for each run.", panels=len(keys))


def _traits(pools: Sequence[Pool]) -> tuple[dict[str, float], list[Plot]]:
    """Return, for each trait, how its shift goes with the behaviour across the runs."""
    results: dict[str, float] = {}
    plots: list[Plot] = []
    for name in dict.fromkeys(name for pool in pools for run in pool.runs for name in shifted_traits(run.results)):
        shift = f"traits/{name}/shift"
        points = {
            pool.title: [
                (run.results[shift], run.results[RATE]) for run in pool.runs if {shift, RATE} <= run.results.keys()
            ]
            for pool in pools
        }
        together = [point for own_points in points.values() for point in own_points]
        key = f"traits/{name}/r"
        if correlation := correlate(key, [x for x, _ in together], [y for _, y in together]):
            results |= correlation | {f"{key}/n": len(together)}
            plots.append(_plot_trait(name, points, *correlation.values()))
    return results, plots


def _plot_trait(name: str, points: dict[str, list[tuple[float, float]]], r: float, low: float, high: float) -> Plot:
    def draw(axes: Axes) -> None:
        for number, (title, own_points) in enumerate(points.items()):
            if own_points:
                axes.plot(*zip(*own_points, strict=True), "o", color=f"C{number}", label=title)
        axes.set(xlabel=f"shift along {name}", ylabel="replies with the behaviour", ylim=(-0.04, 1.04))
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))

    verdict = (
        "they moved together" if low > 0 else "they moved apart" if high < 0 else "they did not clearly go together"
    )
    runs = sum(map(len, points.values()))
    note = f"{NOT_BEHAVIOUR} Across these {runs} runs {verdict}: r is {r:.2f} (95%: {low:.2f} to {high:.2f})."
    return Plot(f"The shift along {name}, against the behaviour", draw, note)
