"""Tables and plots, as one offline HTML file."""

import base64
import io
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import matplotlib
import rich.table
from jinja2 import Environment, PackageLoader
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.ticker import FuncFormatter, LogFormatter, MaxNLocator
from rich.text import Text

from recipes.runtime.report.intervals import format_interval

SHOWN_REPLIES = 12
SHOWN_CHARACTERS = 1200
Series = dict[str, list[tuple[int, float]]]  # by name, (step, value)
_PANELS_ACROSS = 5
_LONGEST_NAME = 60
# Journals refuse the Type 3 fonts that a PDF would have by default.
_STYLE: Any = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "text.parse_math": False,
    "pdf.fonttype": 42,
}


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

    def render(self) -> dict[str, bytes]:
        """Return the plot in each file format, by suffix."""
        files = {}
        with matplotlib.rc_context(_STYLE):
            rows = math.ceil(self.panels / _PANELS_ACROSS)
            columns = min(self.panels, _PANELS_ACROSS)
            figure = Figure(figsize=(9, self.height * rows), layout="constrained")
            axes = [figure.add_subplot(rows, columns, index + 1) for index in range(self.panels)]
            self.draw(axes if self.panels > 1 else axes[0])
            for suffix, date_key in (("svg", "Date"), ("pdf", "CreationDate")):
                figure.savefig(content := io.BytesIO(), format=suffix, metadata={date_key: None})
                figure.set_layout_engine("none")  # laying it out is half of the time
                files[suffix] = content.getvalue()
        return files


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


def plot_series(title: str, series: Series, note: str = "", log: bool = True) -> Plot:
    """Plot series of (step, value) as lines, by default on a logarithmic scale."""
    return Plot(title, partial(draw_series, series=series, log=log), note)


def draw_series(axes: Axes, series: Series, log: bool, legend: bool = True) -> None:
    for name, points in series.items():
        sparse = len(points) < 30
        axes.plot(*zip(*points, strict=True), label=name, marker="o" if sparse else "", markersize=4, linewidth=1)
    axes.set(xlabel="step")
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    if log:
        axes.set(yscale="log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(_PlainLogFormatter())
    if legend:
        axes.legend()


class _PlainLogFormatter(LogFormatter):
    """Labels the same ticks as its base, but as 0.6 and not as 6e-01."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        return f"{x:g}" if super().__call__(x, pos) else ""


def draw_heat_map(axes: Axes, grid: Any, steps: Sequence[int], rows: Sequence[Any], **colours: Any) -> AxesImage:
    """Draw values, [rows, steps], as cells of one size. `colours` are arguments of `imshow`."""
    image = axes.imshow(grid, origin="lower", aspect="auto", interpolation="nearest", **colours)
    axes.set(xlabel="step")
    for axis, names in ((axes.xaxis, steps), (axes.yaxis, rows)):
        axis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
        axis.set_major_formatter(FuncFormatter(lambda tick, _, names=names: dict(enumerate(names)).get(tick, "")))
    return image


def render_report(
    title: str, lead: str, sections: Sequence[Table | Plot], listings: dict[str, str]
) -> tuple[str, dict[str, bytes]]:
    """Return the report's HTML, with all text escaped, and its plots as files by name.

    `listings` are shown verbatim, folded away at the end.
    """
    files: dict[str, bytes] = {}
    images = {}
    for place, plot in enumerate(sections):
        if isinstance(plot, Plot):
            stem = "_".join(re.findall(r"\w+", plot.title.lower()))[:_LONGEST_NAME]
            stem += f"_{place}" if f"{stem}.svg" in files else ""
            files |= {f"{stem}.{suffix}": content for suffix, content in plot.render().items()}
            images[place] = base64.b64encode(files[f"{stem}.svg"]).decode()
    template = Environment(loader=PackageLoader(__package__, ""), autoescape=True).get_template("page.html")
    return template.render(title=title, lead=lead, sections=sections, images=images, listings=listings), files
