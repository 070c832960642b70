"""The learning rate against its limits, and the batch against the gradient's noise."""

import math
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
FAILING_SHARE = 0.3  # of the median critical rate, by the sweep in docs/stability.md
RISE = 0.1  # of the first loss
LISTED_STEPS = 6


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
        if peak >= FAILING_SHARE * typical:
            sentences.append(
                "In a sweep on one small model, rates as high as that failed, and a tenth of the median did well."
            )
    if exceeded := [step for step, rate in logged["curvature/critical_lr"] if 0 < rate < peak]:
        sentences.append(f"The peak learning rate is above it at step {_listed(exceeded)}.")
    for key, loss in (("curvature/critical_lr", "their loss"), ("curvature/reference/critical_lr", "the reference's")):
        if uphill := [step for step, rate in logged.get(key, []) if not rate]:
            sentences.append(f"At step {_listed(uphill)}, any rate would raise {loss}.")
    sentences += _signs_of_divergence(metrics)
    drawn = {name: points for name, points in series.items() if points}
    return [plot_series("Critical learning rate", drawn, " ".join(sentences))] if drawn else []


def _plot_edge(metrics: MetricsLog) -> list[Plot]:
    points = _edges(metrics)
    if not points:
        return []

    def draw(axes: Axes) -> None:
        axes.axhline(1, color="gray", linestyle="--", linewidth=1, label="edge of stability")
        draw_series(axes, {"edge": points}, log=all(edge > 0 for _, edge in points))

    typical = median(edge for _, edge in points)
    note = (
        "The learning rate times the top eigenvalue in the measured parameters, under the optimiser's preconditioner, "
        f"over the optimiser's threshold. Its median is {typical:.2g}."
    )
    return [Plot("Edge of stability", draw, f"{note} {_judge_edge(metrics, typical)}")]


def _judge_edge(metrics: MetricsLog, typical: float) -> str:
    if signs := _signs_of_divergence(metrics):
        return " ".join(signs)
    if unsettled := [step for step, converged in metrics.series("curvature/converged") if not converged]:
        return f"The search had not converged at step {_listed(unsettled)}, so the true edge may be higher."
    if typical >= AT_THE_EDGE:
        return "So with these batches as the whole data the loss would oscillate: the rate is at its limit."
    return "So most of the measurements are inside the stable range."


def _signs_of_divergence(metrics: MetricsLog) -> list[str]:
    """Return sentences on a loss that rose or stopped being finite. A model that has blown up is often flat."""
    signs = []
    losses = metrics.series("curvature/loss")
    if risen := [step for step, loss in losses if loss - losses[0][1] > RISE * abs(losses[0][1])]:
        signs.append(f"The loss on the monitor's batches is well above its start at step {_listed(risen)}.")
    logged_losses = metrics.several(*(key for key in metrics.latest() if "loss" in key)).values()
    if broken := sorted({step for points in logged_losses for step, loss in points if not math.isfinite(loss)}):
        signs.append(f"The loss is not finite at step {_listed(broken)}.")
    if failed := [step for step, _ in metrics.series("curvature/failed")]:
        signs.append(f"The measurement failed at step {_listed(failed)}.")
    if risen or broken:
        signs.append("After a divergence, the curvature can look safe: do not read it as a sign of a good rate.")
    return signs


def _listed(steps: list[int]) -> str:
    further = len(steps) - LISTED_STEPS
    return ", ".join(map(str, steps[:LISTED_STEPS])) + (f" and {further} more" if further > 0 else "")


def _plot_noise(metrics: MetricsLog) -> list[Plot]:
    points = [(step, scale) for step, scale in metrics.series("curvature/noise_scale") if scale]
    note = (
        "The batch size, in examples, at which a gradient is half noise. A step is left out if the monitor's batches "
        "show no common gradient, and so the scale is far above their size."
    )
    return [plot_series("Gradient noise scale", {"noise scale": points}, note)] if points else []
