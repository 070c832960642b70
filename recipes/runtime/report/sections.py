"""Tables and plots, as one offline HTML file."""

import base64
import io
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import matplotlib
import rich.table
from jinja2 import Environment, PackageLoader
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter, MaxNLocator
from rich.text import Text

from recipes.runtime.report.intervals import format_interval

SHOWN_REPLIES = 12
SHOWN_CHARACTERS = 1200
_PANELS_ACROSS = 5
_STYLE: Any = {"axes.spines.top": False, "axes.spines.right": False, "legend.frameon": False, "text.parse_math": False}


@dataclass(frozen=True)
class Table:
    """A table of text, for the report and the terminal."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""

    def __rich__(self) -> rich.table.Table:
        table = rich.table.Table(title=Text(self.title), title_justify="left", box=None, padding=(0, 1, 0, 0))
        for column in self.columns:
            table.add_column(column, overflow="fold")
        for row in self.rows:
            table.add_row(*map(Text, row))  # as Text, brackets in users' words are not markup
        return table


@dataclass(frozen=True)
class Plot:
    """A plot for the report, which is drawn when the report is written."""

    title: str
    draw: Callable[[Any], None]  # takes the axes, or with several panels a list of them
    note: str = ""
    panels: int = 1
    height: float = 3.2

    def data_uri(self) -> str:
        with matplotlib.rc_context(_STYLE):
            rows = math.ceil(self.panels / _PANELS_ACROSS)
            columns = min(self.panels, _PANELS_ACROSS)
            figure = Figure(figsize=(9, self.height * rows), layout="constrained")
            axes = [figure.add_subplot(rows, columns, index + 1) for index in range(self.panels)]
            self.draw(axes if self.panels > 1 else axes[0])
            figure.savefig(svg := io.BytesIO(), format="svg")
        return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"


@dataclass(frozen=True)
class Findings:
    """What a recipe has to say at the end of a run."""

    summary: Table | None  # for the terminal
    sections: Sequence[Table | Plot] = ()  # for the report
    records: Sequence[dict[str, Any]] | None = None  # for predictions.jsonl
    results: dict[str, float] = field(default_factory=dict)  # for results.json
    further_summaries: Sequence[Table] = ()  # for the terminal too


def with_interval(metrics: Mapping[str, float], key: str) -> str:
    """Return a table's cell for a score, above its interval if it has one."""
    if f"{key}_low" in metrics:
        return f"{metrics[key]:.3f}\n({format_interval(metrics[f'{key}_low'], metrics[f'{key}_high'])})"
    return f"{metrics[key]:.3f}" if key in metrics else ""


def shorten(text: str) -> str:
    """Leave out the middle of a long text, and say how much is missing."""
    half = SHOWN_CHARACTERS // 2
    left_out = len(text) - SHOWN_CHARACTERS
    return text if left_out <= 40 else f"{text[:half]} [{left_out:,} more characters] {text[-half:]}"


def plot_series(title: str, series: dict[str, list[tuple[int, float]]], note: str = "", log: bool = True) -> Plot:
    """Plot series of (step, value) as lines, by default on a logarithmic scale."""

    def draw(axes: Axes) -> None:
        for name, points in series.items():
            sparse = len(points) < 30
            axes.plot(*zip(*points, strict=True), label=name, marker="o" if sparse else "", linewidth=1)
        axes.set(xlabel="step")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        if log:
            axes.set(yscale="log")
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter(LogFormatter())
        axes.legend()

    return Plot(title, draw, note)


def render_report(title: str, lead: str, sections: Sequence[Table | Plot], listings: dict[str, str]) -> str:
    """Return the report's HTML, with all text escaped. `listings` are shown verbatim, folded away at the end."""
    template = Environment(loader=PackageLoader(__package__, ""), autoescape=True).get_template("page.html")
    return template.render(title=title, lead=lead, sections=sections, listings=listings)
