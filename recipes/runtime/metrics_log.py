"""`metrics.csv`. Lightning's own CSV logger deletes the earlier rows when a run resumes."""

import csv
import io
import math
import time
from collections.abc import Mapping
from typing import Any

from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only

from datamodules import InputError
from datamodules.tables import csv_rows
from recipes.runtime.run_folder import RunFolder

FILE = "metrics.csv"
SAVE_EVERY_SECONDS = 10


class MetricsLog(Logger):
    """One row per step. A run that resumes keeps the rows before `first_step`."""

    def __init__(self, folder: RunFolder, first_step: int = 0) -> None:
        super().__init__()
        self.folder = folder
        self._saved = time.monotonic()
        self.rows: dict[int, dict[str, float]] = {}
        if first_step and (folder.path / FILE).exists():
            logged = folder.read(FILE, lambda text: parse_rows(text.encode(), FILE, keep_case=True))
            self.rows = {step: row for step, row in logged.items() if step < first_step}

    @property
    def name(self) -> str:
        return "metrics"

    @property
    def version(self) -> str:
        return ""

    def series(self, name: str) -> list[tuple[int, float]]:
        return sorted((step, row[name]) for step, row in self.rows.items() if name in row)

    def several(self, *names: str) -> dict[str, list[tuple[int, float]]]:
        return {name: points for name in names if (points := self.series(name))}

    def latest(self) -> dict[str, float]:
        return {name: value for step in sorted(self.rows) for name, value in self.rows[step].items() if name != "epoch"}

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """Do nothing: the hyperparameters are in `config.yaml`."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        self.rows.setdefault(step or 0, {}).update(metrics)
        if time.monotonic() - self._saved >= SAVE_EVERY_SECONDS:
            self.flush()

    def finalize(self, status: str) -> None:
        self.flush()

    @rank_zero_only
    def flush(self) -> None:
        if not self.rows:
            return
        text = io.StringIO()
        writer = csv.DictWriter(text, ["step", *dict.fromkeys(name for row in self.rows.values() for name in row)])
        writer.writeheader()
        writer.writerows({"step": step, **self.rows[step]} for step in sorted(self.rows))
        self.folder.write_text(FILE, text.getvalue())
        self._saved = time.monotonic()


def parse_rows(content: bytes, file_name: str, *, keep_case: bool = False) -> dict[int, dict[str, float]]:
    """Return the metrics of a CSV file by step. Lightning's own logger spreads a step over several rows."""
    rows: dict[int, dict[str, float]] = {}
    for place, cells in csv_rows(content, file_name, keep_case=keep_case):
        numbers = {name: _as_number(place, name, cell) for name, cell in cells.items() if cell.strip()}
        step = numbers.pop("step", math.nan)
        if not step.is_integer():
            raise InputError(f"{place}: it needs a whole number under `step`.")
        rows.setdefault(int(step), {}).update(numbers)
    return rows


def _as_number(place: str, column: str, cell: str) -> float:
    try:
        return float(cell)
    except ValueError as error:
        raise InputError(f"{place}: `{column}` is {cell[:40]!r}. It must be a number, as in 0.5.") from error
