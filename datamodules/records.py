"""Rows as checked records, each with its place in its file."""

import hashlib
import json
import logging
import math
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from io import BufferedReader
from pathlib import Path
from typing import Annotated, Any, ClassVar, TypeVar

from lightning.pytorch.utilities import rank_zero_only
from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    StringConstraints,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from datamodules.cells import FailedFormula
from datamodules.errors import InputError
from datamodules.rows import Row, fold_keys, is_blank, unused_columns
from datamodules.tables import json_rows

Text = Annotated[str, StringConstraints(min_length=1)]
T = TypeVar("T")
_log = logging.getLogger(__name__)


class Record(BaseModel):
    """A row's schema. Keys match in any letter case, null means absent, and a number may stand for a string.

    A `Row` that is checked against it learns which of its columns were read, and which keys of nested objects were not.
    """

    model_config = ConfigDict(str_strip_whitespace=True, coerce_numbers_to_str=True)
    part_of: ClassVar[str] = ""  # for a nested object, what to call its list when naming a key that was not read

    @model_validator(mode="before")
    @classmethod
    def _fold_keys(cls, given: Any, info: ValidationInfo) -> Any:
        cells = fold_keys(given)
        read = set()
        for names in _keys_by_field(cls):
            if not (present := [name for name in names if name in cells]):
                continue
            key = next((name for name in present if not is_blank(cells[name])), present[0])
            for blank in present[: present.index(key)]:
                del cells[blank]
            if cells[key] != "#N/A":  # which, as a label or a group, means none
                _require_value(key, cells[key])
            read.add(key)
        if isinstance(given, Row):
            given.used |= read
        elif cls.part_of and isinstance(info.context, Row):
            unread = [key for key, cell in cells.items() if key not in read and not is_blank(cell)]
            info.context.set_aside += [f"{key} (in {cls.part_of})" for key in unread]
        return cells


@cache
def _keys_by_field(schema: type[Record]) -> list[list[str]]:
    """Return for each field, the keys that it may come from, in the order in which they are tried."""
    aliases = {name: field.validation_alias or name for name, field in schema.model_fields.items()}
    return [
        list(map(str, alias.choices)) if isinstance(alias, AliasChoices) else [str(alias)] for alias in aliases.values()
    ]


def _require_value(key: str, cell: Any) -> None:
    """Refuse a spreadsheet's error, and NaN and Infinity, which would be read as the texts "nan" and "inf"."""
    if isinstance(cell, FailedFormula):
        raise ValueError(f"{key} is {cell!r}, which is a spreadsheet's error. Fix the cell, or use JSON if it is meant")
    if isinstance(cell, float) and not math.isfinite(cell):
        shown = "NaN" if math.isnan(cell) else "Infinity"
        raise ValueError(f"{key} holds {shown}, which is no text. Write null for a missing value, or remove the row")
    for item in cell if isinstance(cell, list) else ():
        _require_value(key, item)


R = TypeVar("R", bound=Record)


class Files:
    """Reads data files, and keeps a record of each by its location.

    Attributes:
        digests: The SHA-256, for `run.json`.
        unused: The columns that hold something and were not read.
        skipped: How many rows were left out, by reason.
        misread_by_version_1: A row that a run of format version 1 read otherwise, in words.
    """

    def __init__(self) -> None:
        self.digests: dict[str, str] = {}
        self.unused: dict[str, list[str]] = {}
        self.skipped: dict[str, dict[str, int]] = {}
        self.misread_by_version_1: dict[str, str] = {}
        self._said: set[str] = set()

    def report(
        self, location: str, unused: Sequence[str], skipped: Mapping[str, int] | None = None, note: str = ""
    ) -> None:
        """Record what was not read from a file, and say it in one line. `note` follows the unused columns."""
        self.unused[location] = list(unused)
        self.skipped[location] = dict(skipped or {})
        sentences = [f"Columns not used: {', '.join(unused)}.", note] if unused else []
        sentences += [f"Rows left out: {count:,} {reason}." for reason, count in self.skipped[location].items()]
        if sentences:
            self.warn(f"{location}: {' '.join(filter(None, sentences))}")

    def report_rows(self, location: str, rows: Sequence[Row]) -> None:
        self.report(location, unused_columns(rows))

    def check_rows(self, location: str, placed: Iterable[tuple[str, Any]], schema: type[R]) -> list[tuple[str, R]]:
        """Check each (place, cells) against a schema, and report the columns that it has no field for."""
        rows = [Row(place, cells) for place, cells in placed]
        records = [(row.place, check_row(row.place, row, schema)) for row in rows]
        self.report_rows(location, rows)
        return records

    def warn(self, line: str) -> None:
        """Log a line once, however often the file is read."""
        if line not in self._said:
            self._said.add(line)
            rank_zero_only(_log.warning)("%s", line)

    def read(self, path: Path) -> bytes:
        with _opened(path) as file:
            content = file.read()
        self.digests[str(path)] = hashlib.sha256(content).hexdigest()
        return content

    def take_digest(self, path: Path) -> str:
        """Record and return the digest of a file that is parsed afterwards, a row at a time."""
        if path.is_fifo():
            raise InputError(f"{path} is a pipe, which can be read only once. Save it as a file.")
        with _opened(path) as file:
            self.digests[str(path)] = hashlib.file_digest(file, "sha256").hexdigest()
        return self.digests[str(path)]

    def records(self, path: Path, schema: type[R]) -> list[tuple[str, R]]:
        return parse_records(self.read(path), str(path), schema)


@contextmanager
def _opened(path: Path) -> Iterator[BufferedReader]:
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def as_key(name: str) -> str:
    """Turn a class's name, however it was typed, into a part of a result's key."""
    return "_".join(unicodedata.normalize("NFKC", name).lower().replace("/", " ").rstrip(". ").split())


def parse_records(content: bytes, name: str, schema: type[R]) -> list[tuple[str, R]]:
    """Check every row of a JSON array or of JSON Lines."""
    records = [(place, check_row(place, row, schema)) for place, row in json_rows(content, name)]
    if not records:
        raise InputError(f"{name} holds no rows.")
    return records


def check_row(place: str, row: Any, schema: type[R]) -> R:
    """Validate a row against a schema, and refuse a bad one in a message that names its place."""
    try:
        return schema.model_validate(row, context=row)
    except ValidationError as error:
        raise _fault(place, "", error) from error


def check_cell(row: Row, column: str, adapter: TypeAdapter[T]) -> T:
    """Take one column of a row as the adapter's type."""
    cell = row.take(column)
    try:
        _require_value(column, cell)
        return adapter.validate_python(cell, context=row)
    except ValidationError as error:
        raise _fault(row.place, column, error) from error
    except ValueError as error:
        raise InputError(f"{row.place}: {error}.") from error


def _fault(place: str, column: str, error: ValidationError) -> InputError:
    fault = error.errors()[0]
    path = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in fault["loc"])
    cause = "missing" if fault["type"] == "missing" else fault["msg"].removeprefix("Value error, ")
    if fault["type"] == "string_type":
        cause += f", but is {json.dumps(fault['input'], default=str)[:40]}"
    return InputError(": ".join(filter(None, [place, (column + path).lstrip("."), cause])) + ".")
