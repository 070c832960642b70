"""The parts of a report that need only the logged series, and so can be drawn at any time."""

from matplotlib.axes import Axes

from recipes.runtime.metrics_log import MetricsLog
from recipes.runtime.report.curvature import plot_block_shares, plot_sharpness
from recipes.runtime.report.probes import report_probes
from recipes.runtime.report.sections import Plot, Table, draw_series
from recipes.runtime.report.stability import plot_stability
from recipes.runtime.report.traits import report_traits

_STEP_STATISTICS = {
    "train/lr": "learning rate",
    "train/grad_norm": "gradient's norm, before clipping",
    "train/tokens_per_second": "tokens a second",
}


def report_series(metrics: MetricsLog) -> list[Table | Plot]:
    """Return the plots of the steps' statistics and of the monitors, as far as they were logged."""
    curvature = [*plot_stability(metrics), *plot_sharpness(metrics), *plot_block_shares(metrics)]
    return [*_plot_steps(metrics), *curvature, *report_probes(metrics), *report_traits(metrics)]


def _plot_steps(metrics: MetricsLog) -> list[Plot]:
    series = metrics.several(*_STEP_STATISTICS)

    def draw(panels: list[Axes] | Axes) -> None:
        for axes, (key, points) in zip(panels if isinstance(panels, list) else [panels], series.items(), strict=True):
            draw_series(axes, {key: points}, log=False, legend=False)
            axes.set_title(_STEP_STATISTICS[key], fontsize="medium")
            axes.set_ylim(bottom=0)

    return [Plot("Steps", draw, panels=len(series), height=2.4)] if series else []
