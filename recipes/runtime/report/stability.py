"""The learning rate against its limits, and the batch against the gradient's noise."""

from statistics import median

from matplotlib.axes import Axes

from recipes.runtime.metrics_log import MetricsLog
from recipes.runtime.report.sections import Plot, draw_series, plot_series

_RATES = {
    "train/lr": "learning rate",
    "curvature/critical_lr": "critical",
    "curvature/reference/critical_lr": "critical for the reference",
}
AT_THE_EDGE = 0.9


def plot_stability(metrics: MetricsLog) -> list[Plot]:
    """Plot the critical learning rate, the edge of stability and the noise scale, where they were logged."""
    return [*_plot_rates(metrics), *_plot_edge(metrics), *_plot_noise(metrics)]


def median_stability(metrics: MetricsLog) -> dict[str, float]:
    """Return the medians over a run, which say more than the last values do."""
    series = {"edge": _edges(metrics), "critical_lr": metrics.series("curvature/critical_lr")}
    return {
        f"curvature/median/{name}": median(value for _, value in points) for name, points in series.items() if points
    }


def _edges(metrics: MetricsLog) -> list[tuple[int, float]]:
    """Return the edge by step, but for the end of a schedule, where the rate is 0."""
    return [(step, edge) for step, edge in metrics.series("curvature/edge") if edge]


def _plot_rates(metrics: MetricsLog) -> list[Plot]:
    logged = metrics.several(*_RATES)
    if "curvature/critical_lr" not in logged:
        return []
    series = {_RATES[key]: [(step, rate) for step, rate in points if rate] for key, points in logged.items()}
    sentences = ["At the critical rate, the next update would no longer lower the loss on the monitor's batches."]
    critical = [rate for _, rate in logged["curvature/critical_lr"]]
    peak = max((rate for _, rate in logged.get("train/lr", [])), default=0)
    if peak and (typical := median(critical)):
        sentences.append(f"Its median is {typical:.2g}, and the peak learning rate is {peak / typical:.2g} times that.")
    for key, loss in (("curvature/critical_lr", "their loss"), ("curvature/reference/critical_lr", "the reference's")):
        if uphill := [str(step) for step, rate in logged.get(key, []) if not rate]:
            sentences.append(f"At step {', '.join(uphill)}, any rate would raise {loss}.")
    drawn = {name: points for name, points in series.items() if points}
    return [plot_series("Critical learning rate", drawn, " ".join(sentences))] if drawn else []


def _plot_edge(metrics: MetricsLog) -> list[Plot]:
    points = _edges(metrics)
    if not points:
        return []

    def draw(axes: Axes) -> None:
        axes.axhline(1, color="gray", linestyle="--", linewidth=1, label="edge of stability")
        draw_series(axes, {"edge": points}, log=False)
        axes.set_ylim(bottom=0)

    typical = median(edge for _, edge in points)
    verdict = "So with these batches as the whole data the loss would oscillate: the rate is at its limit."
    note = (
        "The learning rate times the top eigenvalue under the optimiser's preconditioner, over the optimiser's "
        f"threshold. Its median is {typical:.2g}. "
        + (verdict if typical >= AT_THE_EDGE else "So most of the run is inside the stable range.")
    )
    return [Plot("Edge of stability", draw, note)]


def _plot_noise(metrics: MetricsLog) -> list[Plot]:
    points = [(step, scale) for step, scale in metrics.series("curvature/noise_scale") if scale]
    note = (
        "The batch size, in examples, at which a gradient is half noise. A step is left out if the monitor's batches "
        "show no common gradient, and so the scale is far above their size."
    )
    return [plot_series("Gradient noise scale", {"noise scale": points}, note)] if points else []
