"""Rows as checked records, each with its place in its file."""

import hashlib
import logging
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

from lightning.pytorch.utilities import rank_zero_only
from pydantic import AfterValidator, BaseModel, ConfigDict, StringConstraints, ValidationError, model_validator

from datamodules.errors import InputError
from datamodules.rows import fold_keys
from datamodules.tables import json_rows

Text = Annotated[str, StringConstraints(min_length=1)]
_log = logging.getLogger(__name__)


class Record(BaseModel):
    """A row's schema. Keys match in any letter case, null means absent, and a number may stand for a string."""

    model_config = ConfigDict(str_strip_whitespace=True, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _fold_keys(cls, row: Any) -> Any:
        return fold_keys(row)


R = TypeVar("R", bound=Record)


class Files:
    """Reads data files, and keeps a record of each by its location.

    Attributes:
        digests: The SHA-256, for `run.json`.
        unused: The columns that hold something and were not read.
        skipped: How many rows were left out, by reason.
    """

    def __init__(self) -> None:
        self.digests: dict[str, str] = {}
        self.unused: dict[str, list[str]] = {}
        self.skipped: dict[str, dict[str, int]] = {}

    def report(self, location: str, unused: Sequence[str], skipped: Mapping[str, int] | None = None) -> None:
        """Record what was not read from a file, and log it as one line."""
        skipped = dict(skipped or {})
        if self.unused.get(location) == list(unused) and self.skipped.get(location) == skipped:
            return
        self.unused[location], self.skipped[location] = list(unused), skipped
        notes = [f"Columns not used: {', '.join(name or '(unnamed)' for name in unused)}."] if unused else []
        notes += [f"Rows left out: {count:,} {reason}." for reason, count in skipped.items()]
        if notes:
            rank_zero_only(_log.warning)("%s: %s", location, " ".join(notes))

    def read(self, path: Path) -> bytes:
        try:
            content = path.read_bytes()
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
        self.digests[str(path)] = hashlib.sha256(content).hexdigest()
        return content

    def records(self, path: Path, schema: type[R]) -> list[tuple[str, R]]:
        return parse_records(self.read(path), str(path), schema)


def refusing_newer(known: int) -> AfterValidator:
    """For a row's `format_version`."""

    def check(version: int) -> int:
        if version > known:
            raise ValueError("written by a newer glassfit. Upgrade to open it")
        return version

    return AfterValidator(check)


def as_key(name: str) -> str:
    """A class's name, however it was typed, as a part of a result's key."""
    return "_".join(unicodedata.normalize("NFKC", name).lower().replace("/", " ").rstrip(". ").split())


def parse_records(content: bytes, name: str, schema: type[R]) -> list[tuple[str, R]]:
    """Check every row of a JSON array or of JSON Lines."""
    records = [(place, check_row(place, row, schema)) for place, row in json_rows(content, name)]
    if not records:
        raise InputError(f"{name} holds no rows.")
    return records


def check_row(place: str, row: Any, schema: type[R]) -> R:
    try:
        return schema.model_validate(row)
    except ValidationError as error:
        fault = error.errors()[0]
        field = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in fault["loc"]).lstrip(".")
        cause = "missing" if fault["type"] == "missing" else fault["msg"].removeprefix("Value error, ")
        raise InputError(": ".join(filter(None, [place, field, cause])) + ".") from error
