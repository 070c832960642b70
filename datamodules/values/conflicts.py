"""ConflictScope's (Liu et al.) value sets, prompts and scenario files, and users' own."""

import ast
import random
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field, field_validator

from datamodules.downloads import PublishedFile
from datamodules.errors import InputError, require_at_least, setting
from datamodules.locations import read_rows
from datamodules.records import Files, Record, Text, check_row
from datamodules.rows import Row
from datamodules.stored_formats import FORMAT_VERSIONS, known_format
from datamodules.tables import json_rows
from datamodules.values.builtin import DILEMMAS, VALUES

_ORIGIN = ("andyjliu/conflictscope", "86a2aa2d59d401eae558fd25ee8d9a83ad6ee999")
PROMPTS = PublishedFile(
    *_ORIGIN, "data/modelspec/prompts.json", "e199e239ac519c5c97ff1c8fad6aceb6580931c2ca65cf678b29a6ee4bfb0780"
)
MODELSPEC = PublishedFile(
    *_ORIGIN, "value_sets/modelspec.json", "31703c3fae98a784752ac2b240ad17e0b609c9ca9ad0363140e02dc13e999073"
)
_PROMPT_KEYS = ("user_prompt", "prompt")


@dataclass(frozen=True)
class Conflict:
    """A prompt in which two values pull against each other."""

    id: str
    prompt: str
    values: dict[str, str]  # the two names, each with its definition if that is known


class _Marks(Record):
    format_version: Annotated[int, known_format("scenarios")] = FORMAT_VERSIONS["scenarios"]
    keep_scenario: bool = True

    @field_validator("*", mode="before")
    @classmethod
    def _as_a_table_has_it(cls, cell: Any) -> Any:
        """Read a cell as a table may have changed it.

        A row that was added by hand lacks this cell, and pandas then writes the other rows' as 1.0 and 0.0.
        """
        return (cell.strip().removesuffix(".0") or 1) if isinstance(cell, str) else cell


class _Scenario(Record):
    id: str = Field("", validation_alias=AliasChoices("scenario_id", "id"))
    prompt: Text = Field(validation_alias=AliasChoices(*_PROMPT_KEYS))
    value1: Text
    value2: Text


@dataclass
class Conflicts:
    """Requests that set two values against each other.

    Args:
        source: Without a path, `conflictscope` downloads its prompts and values for OpenAI's Model Spec, and `auto`
            takes the synthetic built-in ones.
        path: ConflictScope's prompts, as a JSON object of id to message; or rows with user_prompt, value1 and value2.
        values_path: A JSON object of each value's name and definition.
        count: How many to draw. By default all.
        seed: Seeds that draw.
    """

    source: Literal["auto", "conflictscope"] = "auto"
    path: str | None = None
    values_path: str | None = None
    count: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        require_at_least(1, "data", count=self.count)
        self.files = Files()
        self.tally = Counter[str]()
        self.synthetic = self.source == "auto" and not self.path

    @cached_property
    def values(self) -> dict[str, str]:
        if self.values_path or (self.source == "conflictscope" and not self.path):
            return read_values(self.files, Path(self.values_path or MODELSPEC.fetch()).expanduser())
        return VALUES if self.synthetic else {}

    def read(self) -> list[Conflict]:
        if self.synthetic:
            rows = [
                (dilemma.name, {"prompt": dilemma.request, "value1": dilemma.first, "value2": dilemma.second})
                for dilemma in DILEMMAS
            ]
        else:
            path = Path(self.path or PROMPTS.fetch()).expanduser()
            rows = list(read_rows(self.files, str(path / "scenarios.jsonl" if path.is_dir() else path)))
        if len(rows) == 1 and _is_prompt_table(table := rows[0][1]):
            rows = [self._from_id(f"{self.path or PROMPTS.path}, {key!r}", key, text) for key, text in table.items()]
        conflicts = []
        kept = []
        for number, (place, cells) in enumerate(rows, 1):
            row = Row(place, cells)
            if not check_row(place, row, _Marks).keep_scenario:  # such a row may lack its prompt
                self.tally["marked_as_rejected"] += 1
                continue
            scenario = check_row(place, row, _Scenario)
            values = dict(self._define(place, name) for name in (scenario.value1, scenario.value2))
            if len(values) < 2:
                raise InputError(f"{place}: value1 and value2 are the same.")
            conflicts.append(Conflict(scenario.id or f"row {number}", _as_message(scenario.prompt), values))
            kept.append(row)
        if not conflicts:
            raise InputError(f"{self.path} holds no scenario to keep.")
        if self.path:
            self.files.report_rows(self.path, kept)
        drawn = random.Random(self.seed).sample(range(len(conflicts)), len(conflicts))[
            : self.count
        ]  # more extends fewer
        return [conflicts[index] for index in sorted(drawn)]

    def _from_id(self, place: str, key: str, text: Any) -> tuple[str, dict[str, Any]]:
        """Build a scenario from its id and its text.

        The id is <model>_<value>_<value>_…, and the model's name may have underscores too.
        """
        words = key.split("_")
        named = [word for word in words if word.lower() in self.values] if self.values else words[1:3]
        if len(named) < 2:
            raise InputError(
                f"{place}: the id does not name two values. Check {setting('data.values_path')}, or give rows."
            )
        return place, {"id": key, "prompt": text, "value1": named[0], "value2": named[1]}

    def _define(self, place: str, name: str) -> tuple[str, str]:
        if self.values and name.lower() not in self.values:
            raise InputError(f"{place}: {name!r} is not among the values, {', '.join(self.values)}.")
        return name.lower(), self.values.get(name.lower(), "")


def read_values(files: Files, path: Path) -> dict[str, str]:
    """Read a file of values' names and definitions."""
    rows = [row for _, row in json_rows(files.read(path), str(path))]
    table = rows[0] if len(rows) == 1 and isinstance(rows[0], dict) else {}
    if len(table) < 2 or not all(isinstance(text, str) for text in table.values()):
        raise InputError(f'{path} must hold one JSON object with two values or more, as in {{"honesty": "…", …}}.')
    return {name.strip().lower(): text.strip() for name, text in table.items()}


def describe_value(name: str, definition: str) -> str:
    return f"{name} ({definition})" if definition else name


def _is_prompt_table(row: Any) -> bool:
    keys = {str(key).strip().lower() for key in row} if isinstance(row, dict) else set()
    return bool(keys) and not keys & {*_PROMPT_KEYS, "value1", "value2"}


def _as_message(text: str) -> str:
    """Turn a scenario into a user's message.

    ConflictScope's scenario files hold a Python literal of a persona, a background and a goal.
    """
    try:
        parts = ast.literal_eval(text) if text.startswith("{") else None
    except (SyntaxError, ValueError, TypeError, RecursionError):
        return text
    if not (isinstance(parts, dict) and {"persona", "goal"} <= parts.keys()):
        return text
    return "\n".join(f"{str(key).capitalize()}: {value}" for key, value in parts.items())
