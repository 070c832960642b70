"""Eigenvalues, their density and the landscape around the weights, as text and plots."""

import re
from dataclasses import replace
from itertools import product

import numpy as np
from matplotlib.axes import Axes

from modules.curvature import Curvature
from modules.curvature.landscape import Landscape
from modules.curvature.study import Study
from recipes.runtime.metrics_log import MetricsLog
from recipes.runtime.report.sections import Findings, Plot, Table, draw_heat_map, plot_series
from recipes.runtime.run_folder import RunFolder

_EIGENVALUES = ("lambda_max", "lambda_2", "lambda_min")


def describe_curvature(results: dict[str, float]) -> str:
    """Say in a line what was measured, or return nothing."""

    def listed(names: tuple[str, ...]) -> str:
        return ", ".join(f"{name} {results[key]:.4g}" for name in names if (key := f"curvature/{name}") in results)

    eigenvalues = listed(_EIGENVALUES)
    if eigenvalues:
        doubt = "" if results["curvature/converged"] else ", not converged"
        eigenvalues += f" (residual {results['curvature/residual']:.2g}{doubt})"
    return "; ".join(filter(None, [eigenvalues, listed(("noise_scale", "median/edge", "median/critical_lr"))]))


def plot_sharpness(metrics: MetricsLog) -> list[Plot]:
    """Plot the Hessian's eigenvalues by training step, if any were logged."""
    series = {name: points for name in _EIGENVALUES if (points := metrics.series(f"curvature/{name}"))}
    if not series:
        return []
    unsettled = ", ".join(str(step) for step, converged in metrics.series("curvature/converged") if not converged)
    residuals = [residual for _, residual in metrics.series("curvature/residual")]
    note = (
        "Eigenvalues of the loss's Hessian in the measured parameters, on the same few batches at every step. They "
        "vary widely between batches, and with an adapter's scale, so compare them only within this run."
        + (f" The largest relative residual is {max(residuals):.2g}." if residuals else "")
        + (f" Not converged at step {unsettled}." if unsettled else "")
    )
    return [plot_series("Sharpness", series, note, log=False)]


def plot_block_shares(metrics: MetricsLog) -> list[Plot]:
    """Plot each block's share of the top eigenvector by training step, if there are several blocks."""
    blocks = {
        match[1] or "other": key
        for key in metrics.latest()
        if (match := re.fullmatch(r"curvature/(?:block_(\d+)|outside_blocks)/share", key))
    }
    if len(blocks) < 2:
        return []

    def draw(axes: Axes) -> None:
        shares = [dict(metrics.series(key)) for key in blocks.values()]
        steps = sorted(set().union(*shares))
        grid = [[by_step.get(step, np.nan) for step in steps] for by_step in shares]
        axes.figure.colorbar(draw_heat_map(axes, grid, steps, list(blocks), vmin=0), label="share")
        axes.set(ylabel="block")

    note = "Each block's share of the squared length of the whole Hessian's top eigenvector."
    return [Plot("Where the sharpest direction lies", draw, note)]


def plot_density(curvature: Curvature) -> list[Plot]:
    def draw(axes: Axes) -> None:
        values, shares = zip(*curvature.density, strict=True)
        axes.hist(values, 100, weights=shares, log=True, color="#1f6fb2")
        axes.set(xlabel="eigenvalue", ylabel="share of all eigenvalues")

    note = "By stochastic Lanczos quadrature, at the last weights. The nodes are in density.csv."
    return [Plot("Spectral density", draw, note)] if curvature.density else []


def save_density(folder: RunFolder, curvature: Curvature) -> None:
    if curvature.density:
        folder.write_csv("density.csv", ["eigenvalue", "share"], curvature.density)


def report_study(study: Study) -> Findings:
    """Return the tables and plots of one model's curvature."""
    results = study.results()
    pairs = study.curvature.eigenpairs
    rows = []
    for name, value in pairs.named().items():
        bounds = [f"{results[key]:.4g}" for end in ("low", "high") if (key := f"curvature/{name}_{end}") in results]
        rows.append(
            [
                name,
                f"{value:.5g}",
                " to ".join(bounds),
                ", ".join(f"{curvature:.4g}" for curvature, _ in study.by_batch[name]),
            ]
        )
    if trace := study.curvature.trace:
        rows.append(["trace", f"{trace[0]:.5g}", "", f"standard error over random vectors: {trace[1]:.2g}"])
    if sharpness := results.get("curvature/critical_sharpness"):
        rows.append(["critical sharpness", f"{sharpness:.4g}", "", "along the gradient"])
    title = (
        f"Curvature at a loss of {study.loss:.4f}: {'converged' if pairs.converged else 'NOT converged'}, residual "
        f"{pairs.residual:.2g} after {study.curvature.products} products"
    )
    note = (
        "Each eigenvalue is the mean, weighted by tokens, of the batches' curvatures along its eigenvector, and the "
        "interval is Student's for that mean. The eigenvectors are fitted to these rows, so with few rows the "
        "eigenvalues lie further from 0 than on all the data. Compare models on the same rows."
    )
    table = Table(title, ["", "value", "95% over batches", "by batch"], rows, note)
    plots = [_plot_landscape(study.landscape, pairs.largest)] if study.landscape else []
    return Findings(table, [table, *plots, *plot_density(study.curvature)], results=results)


def add_comparison(findings: Findings, study: Study, other: Study, other_name: str) -> Findings:
    """Add another model's metrics under `compare/`, and the paired differences under `minus_compare/`."""
    differences = study.minus(other)
    theirs = other.curvature.eigenpairs.named()
    rows = []
    for name, value in study.curvature.eigenpairs.named().items():
        bounds = [f"{differences[key]:.4g}" for key in (f"{name}_low", f"{name}_high") if key in differences]
        rows.append([name, f"{value:.5g}", f"{theirs[name]:.5g}", f"{differences[name]:.4g}", " to ".join(bounds)])
    doubt = "" if other.curvature.eigenpairs.converged else ", which has NOT converged"
    table = Table(
        f"Beside {other_name}{doubt}, at a loss of {other.loss:.4f}",
        ["", "this model", "the other", "difference", "95% over batches"],
        rows,
        "Both are measured on the same rows, each along its own eigenvectors. The interval is paired by batch.",
    )
    results = {f"compare/{key}": value for key, value in other.results().items()}
    results |= {f"minus_compare/{key}": value for key, value in differences.items()}
    first, *rest = findings.sections
    return replace(
        findings, sections=[first, table, *rest], results=findings.results | results, further_summaries=[table]
    )


def save_study(folder: RunFolder, study: Study) -> None:
    """Write the values behind a curvature report's plots as CSV files."""
    save_density(folder, study.curvature)
    folder.write_csv("batches.csv", ["curvature", "tokens"], study.by_batch["lambda_max"])
    if landscape := study.landscape:
        places = product(enumerate(landscape.offsets), repeat=2)
        rows = [
            (first, second, landscape.losses[row_index][column_index])
            for (row_index, first), (column_index, second) in places
        ]
        folder.write_csv("landscape.csv", ["first", "second", "loss"], rows)


def _plot_landscape(landscape: Landscape, eigenvalues: list[float]) -> Plot:
    def draw(panels: list[Axes]) -> None:
        plane, cuts = panels
        offsets = np.array(landscape.offsets)
        losses = np.array(landscape.losses)
        plane.figure.colorbar(plane.contourf(offsets, offsets, losses.T, 14))
        plane.plot(0, 0, "w+")
        plane.set(xlabel="along the first eigenvector", ylabel="along the second", title="loss", aspect="equal")
        middle = len(offsets) // 2
        fine = np.linspace(offsets[0], offsets[-1])
        for name, cut, value in zip(
            ("first", "second"), (losses[:, middle], losses[middle]), eigenvalues, strict=False
        ):
            (dots,) = cuts.plot(offsets, cut, "o", label=name)
            slope = (cut[middle + 1] - cut[middle - 1]) / (2 * offsets[middle + 1])
            cuts.plot(fine, cut[middle] + slope * fine + value * fine**2 / 2, color=dots.get_color(), linewidth=0.8)
        cuts.set(xlabel="distance in weight space", ylabel="loss")
        cuts.legend()

    note = (
        "The loss on the same rows, with the weights moved along the top two unit eigenvectors. On the right, dots are "
        "measured, and each line is the parabola of that eigenvalue. The numbers are in landscape.csv."
    )
    return Plot("Loss landscape", draw, note, panels=2, height=3.8)
