"""JSON and JSON Lines files as checked records, each with its place in the file."""

import hashlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, StringConstraints, ValidationError, model_validator

from datamodules.errors import InputError

Text = Annotated[str, StringConstraints(min_length=1)]
_SPACE = re.compile(r"\s*")


class Record(BaseModel):
    """A row's schema. Keys match in any letter case, null means absent, and a number may stand for a string."""

    model_config = ConfigDict(str_strip_whitespace=True, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _fold_keys(cls, row: Any) -> Any:
        if not isinstance(row, dict):
            raise ValueError(f"expected a JSON object, found {json.dumps(row)[:40]}")
        return {key.strip().lower(): value for key, value in row.items() if value is not None}


R = TypeVar("R", bound=Record)


class Files:
    """Reads data files, and keeps the SHA-256 of each for `run.json`."""

    def __init__(self) -> None:
        self.digests: dict[str, str] = {}

    def read(self, path: Path) -> bytes:
        try:
            content = path.read_bytes()
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
        self.digests[str(path)] = hashlib.sha256(content).hexdigest()
        return content

    def records(self, path: Path, schema: type[R]) -> list[tuple[str, R]]:
        return parse_records(self.read(path), str(path), schema)


def parse_records(content: bytes, name: str, schema: type[R]) -> list[tuple[str, R]]:
    """Check every row of a JSON array or of JSON Lines. Each comes with its place, such as "a.jsonl, line 3"."""
    records = []
    for place, row in _rows(content, name):
        try:
            records.append((place, schema.model_validate(row)))
        except ValidationError as error:
            fault = error.errors()[0]
            field = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in fault["loc"]).lstrip(".")
            cause = "missing" if fault["type"] == "missing" else fault["msg"].removeprefix("Value error, ")
            raise InputError(": ".join(filter(None, [place, field, cause])) + ".") from error
    if not records:
        raise InputError(f"{name} holds no rows.")
    return records


def _rows(content: bytes, name: str) -> Iterator[tuple[str, Any]]:
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{name}, line {line}: not UTF-8 text. Save the file as UTF-8.") from error
    decoder, end, line, counted = json.JSONDecoder(), 0, 1, 0
    while (start := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            where = f"{error.msg}: line {error.lineno}, column {error.colno}"
            raise InputError(f"{name}, line {line}: not valid JSON ({where}).") from error
        except RecursionError as error:
            raise InputError(f"{name}, line {line}: the JSON is nested too deeply.") from error
        if isinstance(value, list):
            yield from ((f"{name}, row {number}", row) for number, row in enumerate(value, 1))
        else:
            yield f"{name}, line {line}", value
