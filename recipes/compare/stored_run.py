"""A run as its folder holds it: its settings, its series, its results and its scores by row."""

import json
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from callbacks.traits import SETTINGS_KEY
from datamodules import InputError
from modules.evaluation.runs import RowScore, Scored
from recipes.runtime.arguments import flatten
from recipes.runtime.metrics_log import FILE as METRICS_FILE
from recipes.runtime.metrics_log import MetricsLog, parse_rows
from recipes.runtime.report.tuning import LOSSES_FILE
from recipes.runtime.run_folder import RunFolder
from recipes.runtime.version1_configs import upgraded

TRAITS_DIGEST = "traits' digest"  # the setting that stands for the monitor's vectors, prompts, rule and limits
Record = dict[str, Any]
_Entry = tuple[str, Hashable, RowScore]  # a metric, what identifies a row, and the row's score


@dataclass(frozen=True)
class StoredRun:
    """What `compare` reads of a run.

    Attributes:
        path: Its folder, resolved.
        name: The folder as it was typed.
        settings: By dotted name, with its recipe and a digest of its data.
        metrics: Its series.
        results: Empty if it has not finished.
        scores: By metric, each held-out row's score.
    """

    path: Path
    name: str
    settings: dict[str, Any]
    metrics: MetricsLog
    results: dict[str, float]
    scores: dict[str, Scored]

    @classmethod
    def open(cls, name: str) -> "StoredRun":
        path = Path(name).expanduser()
        if not (path / "config.yaml").is_file():
            raise InputError(f"There is no run in {name}. Name folders that hold a config.yaml.")
        folder = RunFolder.earlier(name)
        about = folder.about
        settings = {"recipe": f"{about['recipe']} {about['subcommand']}"}
        settings |= dict(flatten(upgraded(folder.read("config.yaml", yaml.safe_load))))
        settings["data's digests"] = " ".join(sorted(digest[:8] for digest in about["data"].values()))
        metrics = MetricsLog(folder)
        if (path / METRICS_FILE).is_file():
            metrics.rows = parse_rows((path / METRICS_FILE).read_bytes(), str(path / METRICS_FILE), keep_case=True)
        if SETTINGS_KEY in metrics.rows.get(0, {}):
            settings[TRAITS_DIGEST] = f"{int(metrics.rows[0][SETTINGS_KEY]):06x}"
        results = folder.read("results.json", json.loads) if (path / "results.json").is_file() else {}
        return cls(path.resolve(), name, settings, metrics, results, _read_scores(folder, about))


def _read_scores(folder: RunFolder, about: Record) -> dict[str, Scored]:
    file_name, read_record = _READERS.get(about["recipe"], ("", None))
    scores_rows = about["subcommand"] in ("fit", "validate", "test")
    if not (read_record and scores_rows and (folder.path / file_name).is_file()):
        return {}
    split = "val" if about["subcommand"] == "validate" else "test"
    records = ({"split": split} | record for record in folder.read_rows(file_name))
    try:
        return _by_metric(entry for record in records for entry in read_record(record))
    except (KeyError, TypeError) as error:
        raise InputError(f"{folder.path / file_name} is damaged. Restore it, or leave that run out.") from error


def _by_metric(entries: Iterable[_Entry]) -> dict[str, Scored]:
    """Sort scores by metric. A row that occurs twice is paired with its second occurrence in another run."""
    scores: dict[str, Scored] = {}
    occurrences: Counter[Hashable] = Counter()
    for metric, row, score in entries:
        occurrences[metric, row] += 1
        scores.setdefault(metric, {})[row, occurrences[metric, row]] = score
    return scores


def _sft(record: Record) -> Iterator[_Entry]:
    yield f"{record['split']}/loss", record["row"], RowScore(record["loss"], record["group"], record["tokens"])


def _reward(record: Record) -> Iterator[_Entry]:
    margin = record["reward_chosen"] - record["reward_rejected"]
    won = 0.5 if margin == 0 else float(margin > 0)
    row = (record["prompt"], record["chosen"], record["rejected"])
    yield f"{record['split']}/accuracy", row, RowScore(won, record["prompt"] or row)


def _policy(record: Record) -> Iterator[_Entry]:
    yield f"{record['split']}/reward", record["prompt"], RowScore(record["reward"], record["prompt"])


def _costom(record: Record) -> Iterator[_Entry]:
    row = (record["conversation"], record["turns"], record["question"], record["answer"])
    tier = record.get("tier", "main")
    metric = f"{record['split']}/accuracy" if tier == "main" else f"{record['split']}/{tier}/accuracy"
    yield metric, row, RowScore(float(record["prediction"] == record["answer"]), record["conversation"])


def _plansformer(record: Record) -> Iterator[_Entry]:
    metric = "test/valid" if record["set"] == "test" else "test/ood/valid"
    yield metric, record["prompt"], RowScore(float(record["outcome"] == "valid"), record["prompt"])


def _benchmark(record: Record) -> Iterator[_Entry]:
    row = (record["question"], record["answer"])
    yield "test/accuracy", row, RowScore(float(record["prediction"] == record["answer"]), row)
    if record.get("right_log_prob") is not None:
        yield "test/log_prob", row, RowScore(record["right_log_prob"], row)


_READERS: dict[str, tuple[str, Callable[[Record], Iterator[_Entry]]]] = {
    "sft": (LOSSES_FILE, _sft),
    "reward": ("predictions.jsonl", _reward),
    "dpo": ("predictions.jsonl", _reward),
    "ppo": ("predictions.jsonl", _policy),
    "grpo": ("predictions.jsonl", _policy),
    "costom": ("predictions.jsonl", _costom),
    "plansformer": ("predictions.jsonl", _plansformer),
    "anneal": ("predictions.jsonl", _benchmark),
}
