"""Drawing a report from the logged series alone: while a run trains, or for any folder."""

import json
import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn

from datamodules import InputError
from recipes.runtime.metrics_log import FILE, MetricsLog, parse_rows
from recipes.runtime.report import Plot, Table, plot_series
from recipes.runtime.report.training import report_series
from recipes.runtime.run_folder import RunFolder

REFRESH_SECONDS = 120
DRAWING_SHARE = 0.02  # of the time, at most
_SERIES_LEAD = "These are the logged series, up to step"
_TRAINED_LOSS = re.compile(r"((train|val|valid|test)\w*[/_])?loss(_step|_epoch)?")
_MONITORED_LR = re.compile(r"lr-.*(?<!-momentum)(?<!-weight_decay)")
_TRANSFORMERS_STATE = "trainer_state.json"
_TRANSFORMERS_KEYS = {
    "loss": "train/loss",
    "eval_loss": "val/loss",
    "learning_rate": "train/lr",
    "grad_norm": "train/grad_norm",
}


class LiveReport(Callback):
    """Rewrites a run's report.html every few minutes while it trains."""

    def __init__(self, folder: RunFolder, title: str, sections: Callable[[], Sequence[Table | Plot]]) -> None:
        self.folder = folder
        self.title = title
        self.sections = sections
        self._due = 0.0

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._due = time.monotonic() + REFRESH_SECONDS

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, batch: Any, index: int) -> None:
        began = time.monotonic()
        if not (trainer.is_global_zero and trainer.global_step) or began < self._due:
            return
        lead = f"This run has not finished. {_SERIES_LEAD} {trainer.global_step}."
        try:
            self.folder.write_report(self.title, lead, self.sections())
        except Exception as error:  # the training is worth more than a view of it
            rank_zero_warn(f"The report was not redrawn: {error}")
        self._due = began + max(REFRESH_SECONDS, (time.monotonic() - began) / DRAWING_SHARE)


def report(run_dir: str) -> None:
    """Draw the series of any run, finished or not, also one of Lightning's CSV logger or of transformers.

    Args:
        run_dir: A folder with a metrics.csv, or with a trainer_state.json in it or in its checkpoints.
    """
    folder = RunFolder(Path(run_dir).expanduser())
    states = [*folder.path.glob(_TRANSFORMERS_STATE), *folder.path.glob(f"checkpoint-*/{_TRANSFORMERS_STATE}")]
    if (folder.path / FILE).is_file():
        path = _draw(folder, _read_series(folder.path / FILE))
    elif states:
        latest = max(states, key=lambda state: state.stat().st_mtime).relative_to(folder.path)
        path = write_report(run_dir, folder.read(str(latest), lambda text: json.loads(text)["log_history"]))
    else:
        below = max(folder.path.glob(f"version_*/{FILE}"), default=None)
        advice = f"Pass --run_dir the folder that holds one{f', such as {below.parent}' if below else ''}."
        raise InputError(f"{run_dir} has no {FILE} or {_TRANSFORMERS_STATE}. {advice}")
    print(f"Report: {path}")


def write_report(folder: str, log_history: Iterable[Mapping[str, Any]]) -> Path:
    """Draw the report for a transformers trainer's `state.log_history` in a folder, and return its path."""
    rows: dict[int, dict[str, float]] = {}
    for entry in log_history:
        numbers = {key: value for key, value in entry.items() if isinstance(value, int | float)}
        rows.setdefault(entry["step"], {}).update({_TRANSFORMERS_KEYS.get(key, key): numbers[key] for key in numbers})
    return _draw(RunFolder(Path(folder).expanduser()), rows)


def _read_series(path: Path) -> dict[int, dict[str, float]]:
    """Read a metrics.csv. The highest rate that Lightning's `LearningRateMonitor` logged stands for `train/lr`."""
    rows = parse_rows(path.read_bytes(), str(path))
    if not rows:
        raise InputError(f"{path} has no rows yet.")
    for row in rows.values():
        if rates := [rate for key, rate in row.items() if _MONITORED_LR.fullmatch(key)]:
            row.setdefault("train/lr", max(rates))
    return rows


def _draw(folder: RunFolder, rows: dict[int, dict[str, float]]) -> Path:
    metrics = MetricsLog(folder)
    metrics.rows = rows
    losses = metrics.several(*filter(_TRAINED_LOSS.fullmatch, metrics.latest()))
    is_positive = all(value > 0 for points in losses.values() for _, value in points)
    sections = [*([plot_series("Loss", losses, log=is_positive)] if losses else []), *report_series(metrics)]
    if not sections:
        raise InputError(f"{folder.path} has logged no loss, learning rate or monitor, so there is nothing to draw.")
    # Any other report.html stays: a finished run's own holds scores and samples that the series do not.
    existing = folder.path / "report.html"
    name = "series.html" if existing.exists() and _SERIES_LEAD.encode() not in existing.read_bytes() else "report.html"
    lead = f"{_SERIES_LEAD} {max(rows, default=0)}."
    folder.write_report(f"glassfit: {folder.path.resolve().name}", lead, sections, name, plots_in="series_plots")
    return folder.path / name
