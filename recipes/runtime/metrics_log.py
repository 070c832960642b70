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
    """One row per step. A run that resumes keeps the rows before `first_step`.

    Rows are appended. The file is written anew only for a new column, or for a step that it has already.
    """

    def __init__(self, folder: RunFolder, first_step: int = 0) -> None:
        super().__init__()
        self.folder = folder
        self._saved = time.monotonic()
        self.rows: dict[int, dict[str, float]] = {}
        self._columns: dict[str, None] = {}  # of the file, once this process has written it
        self._last_saved_step = -1
        self._unsaved_steps: set[int] = set()
        if first_step and (folder.path / FILE).exists():
            logged = folder.read(FILE, _parse_whole_lines)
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
        self._unsaved_steps.add(step or 0)
        if time.monotonic() - self._saved >= SAVE_EVERY_SECONDS:
            self._save(sorted(self._unsaved_steps)[: -1 if self._columns else None])  # the latest may yet get more

    def finalize(self, status: str) -> None:
        self.flush()

    @rank_zero_only
    def flush(self) -> None:
        if self.rows:
            self._save(sorted(self._unsaved_steps))

    def _save(self, steps: list[int]) -> None:
        fits_columns = all(self.rows[step].keys() <= self._columns.keys() for step in steps)
        if self._columns and fits_columns and all(step > self._last_saved_step for step in steps):
            self.folder.append_text(FILE, self._as_csv(steps))
        else:
            steps = sorted(self.rows)
            self._columns = dict.fromkeys(["step", *(name for row in self.rows.values() for name in row)])
            self.folder.write_text(FILE, self._as_csv(steps, with_header=True))
        self._last_saved_step = max([self._last_saved_step, *steps])
        self._unsaved_steps.difference_update(steps)
        self._saved = time.monotonic()

    def _as_csv(self, steps: list[int], with_header: bool = False) -> str:
        text = io.StringIO()
        writer = csv.DictWriter(text, self._columns)
        if with_header:
            writer.writeheader()
        writer.writerows({"step": step, **self.rows[step]} for step in steps)
        return text.getvalue()


def _parse_whole_lines(text: str) -> dict[int, dict[str, float]]:
    """Parse a run's own file, without any last line that a crash or a full disk has cut short."""
    return parse_rows(text[: text.rfind("\n") + 1].encode(), FILE, keep_case=True)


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
