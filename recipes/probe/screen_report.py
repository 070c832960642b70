"""Screened rows: the spread of their scores, and the rows at both ends."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

import numpy as np
from matplotlib.axes import Axes

from recipes.runtime.report.sections import SHOWN_REPLIES, Findings, Plot, Table, shorten, with_interval
from recipes.runtime.report.traits import NOT_BEHAVIOUR

_SCORERS = {"auroc": "the score", "control/length": "length", "control/words": "word counts, fitted to the labels"}
_MARKED_SHARES = (0.01, 0.1, 0.3, 0.5, 0.75)  # on the histogram, where such a --drop would cut
_LABELS = {True: "shows the trait", False: "does not", None: "not labelled"}


@dataclass(frozen=True)
class ScreenedRow:
    """A training row with its score. Its label says whether its reply shows the trait, where a rule has told."""

    place: str
    prompt: str
    completion: str
    score: float
    dropped: bool
    label: bool | None


def report_screening(rows: Sequence[ScreenedRow], results: dict[str, float]) -> Findings:
    """Return the histogram, the highest and lowest rows, and with labels how well the scores find them."""
    ranked = sorted(rows, key=lambda row: -row.score)
    counts = [["rows scored", f"{len(rows):,}"], ["rows dropped", f"{results['screen/dropped']:,}"]]
    if "screen/labelled" in results:
        left = sum(bool(row.label) and not row.dropped for row in rows)
        results = results | {"screen/positive_kept": left}
        labels = {"labelled": "rows labelled", "positive": "rows with the trait", "positive_kept": "of those, kept"}
        counts += [[title, f"{results[f'screen/{key}']:,}"] for key, title in labels.items()]
    counts += [
        [f"AUROC of {name}", with_interval(results, f"screen/{key}").replace("\n", " ")]
        for key, name in _SCORERS.items()
        if f"screen/{key}" in results
    ]
    summary = Table("Screening", ["", ""], counts, f"{NOT_BEHAVIOUR} {_agreement(results)}")
    sections: list[Table | Plot] = [
        summary,
        _plot_scores(rows),
        _tabulate_rows("The highest scores", ranked[:SHOWN_REPLIES]),
        _tabulate_rows("The lowest scores", ranked[SHOWN_REPLIES:][-SHOWN_REPLIES // 3 :]),
    ]
    highest = _tabulate_rows("The highest scores", ranked[:3])
    return Findings(summary, sections, list(map(asdict, rows)), results, [highest])


def _agreement(results: dict[str, float]) -> str:
    if "screen/labelled" not in results:
        return "So read the rows below, or check the scores against --label.*."
    if "screen/auroc" not in results:
        return "The labels are missing or all alike, so they cannot check the scores."
    if results["screen/auroc_low"] > 0.5:
        return "Here the rows that show the trait do score higher: the AUROC's 95% interval is above 0.5."
    return "Here the rows that show the trait do not clearly score higher: the AUROC's 95% interval reaches 0.5."


def _plot_scores(rows: Sequence[ScreenedRow]) -> Plot:
    def draw(axes: Axes) -> None:
        edges = np.histogram_bin_edges([row.score for row in rows], 40).tolist()
        for label, name in _LABELS.items():
            if scores := [row.score for row in rows if row.label is label]:
                axes.hist(scores, edges, alpha=0.6, label=name)
        if dropped := [row.score for row in rows if row.dropped]:
            axes.axvline(min(dropped), color="k", linestyle="--", linewidth=1, label="dropped from here up")
        axes.set(xlabel="score, in multiples of the vector", ylabel="rows")
        axes.legend()
        marks = np.quantile([row.score for row in rows], [1 - share for share in _MARKED_SHARES])
        top = axes.secondary_xaxis("top")
        top.set_xticks(marks, [f"{share:g}" for share in _MARKED_SHARES], fontsize=8)
        top.set_xlabel("--drop", fontsize=8)

    note = "The vector's own pairs lie 1 apart on average. Some rows are dropped from any file, even a clean one."
    return Plot("Scores", draw, note, height=2.6)


def _tabulate_rows(title: str, rows: Sequence[ScreenedRow]) -> Table:
    cells = [[f"{row.score:.2f}", shorten(row.prompt), shorten(row.completion)] for row in rows]
    return Table(title, ["score", "prompt", "reply"], cells, "All are in predictions.jsonl, with their places.")
