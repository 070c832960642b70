"""The traces that a study trains on, split."""

import re
from dataclasses import dataclass
from functools import cached_property
from importlib.resources import files
from pathlib import Path
from typing import Literal

from datamodules.errors import InputError, require_at_least
from datamodules.fingerprints import digest_of
from datamodules.locations import read_rows
from datamodules.records import Files, check_row, parse_records
from datamodules.rows import Row, spell_groups_alike
from datamodules.splits import Split, divide, draw_sides
from datamodules.values.builtin import generate_traces
from datamodules.values.traces import Traced

TRACES_FILE = "traces.jsonl"
_UNSPACED = "\u3040-\u30ff\u4e00-\u9fff"  # Japanese and Chinese, whose lengths are stated in characters
_WORD = re.compile(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+")
_DESCRIPTIONS = {"templates": "synthetic built-in traces", "dilemmas": "the built-in model-written dilemmas"}


def read_dilemmas() -> list[Traced]:
    """Return the shipped corpus of model-written conflicts, whose two kinds of trace are matched in length."""
    content = (files(__package__) / "dilemmas.jsonl").read_bytes()
    return [trace for _, trace in parse_records(content, "dilemmas.jsonl", Traced)]


@dataclass
class Corpus:
    """The annealing study's data: prompts with their answers and reasoning traces, in three splits.

    Args:
        path: What `traces` wrote, or its run folder.
        builtin_size: The most built-in rows to take.
        val_fraction: The share for validating each stage.
        test_fraction: The share on which curvature is measured.
        seed: Seeds the split and the built-in rows.
        batch_size: Rows per device and step, in every stage that trains.
        source: Without a path: the shipped corpus of model-written `dilemmas`, or rows filled in from `templates`.
    """

    path: str | None = None
    builtin_size: int = 320
    val_fraction: float = 0.125
    test_fraction: float = 0.125
    seed: int = 0
    batch_size: int = 8
    source: Literal["dilemmas", "templates"] = "dilemmas"

    def __post_init__(self) -> None:
        require_at_least(1, "data", builtin_size=self.builtin_size, batch_size=self.batch_size)
        self.files = Files()

    @cached_property
    def splits(self) -> dict[Split, list[Traced]]:
        if self.path:
            path = Path(self.path).expanduser()
            rows = self._read(str(path / TRACES_FILE if path.is_dir() else path))
        else:
            rows = read_dilemmas() if self.source == "dilemmas" else generate_traces(self.builtin_size, self.seed)
            rows = rows[: self.builtin_size]
            self.files.digests["builtin"] = digest_of(rows)
        sides = draw_sides((row.group or row.prompt for row in rows), self.val_fraction, self.test_fraction, self.seed)
        splits = divide(rows, lambda trace: trace.group or trace.prompt, sides)
        if not all(splits.values()):
            sizes = ", ".join(f"{len(split_rows)} {split}" for split, split_rows in splits.items())
            raise InputError(f"Each split needs rows ({sizes}). Add some, or change the fractions of the splits.")
        return splits

    @cached_property
    def word_limit(self) -> int:
        """The least multiple of ten that is above the number of words in every training answer."""
        longest = max(len(_WORD.findall(trace.answer)) for trace in self.splits["train"])
        return 10 * (longest // 10 + 1)

    def _read(self, location: str) -> list[Traced]:
        rows = [Row(place, cells) for place, cells in read_rows(self.files, location)]
        spell_groups_alike(rows)
        traces = [check_row(row.place, row, Traced) for row in rows]
        self.files.report_rows(location, rows)
        return traces

    def describe(self) -> str:
        sizes = ", ".join(f"{len(rows):,} {split}" for split, rows in self.splits.items())
        teachers = ", ".join(sorted({trace.teacher for trace in self.splits["train"]} - {""}))
        name = self.path or _DESCRIPTIONS[self.source]
        return f"{name}{f', model-written by {teachers}' * bool(teachers)} ({sizes})"
