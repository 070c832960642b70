"""Rows as checked records, each with its place in its file."""

import hashlib
import json
import unicodedata
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, StringConstraints, ValidationError, model_validator

from datamodules.errors import InputError
from datamodules.tables import json_rows

Text = Annotated[str, StringConstraints(min_length=1)]


class Record(BaseModel):
    """A row's schema. Keys match in any letter case, null means absent, and a number may stand for a string."""

    model_config = ConfigDict(str_strip_whitespace=True, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _fold_keys(cls, row: Any) -> Any:
        if not isinstance(row, dict):
            raise ValueError(f"expected a JSON object, found {json.dumps(row, default=str)[:40]}")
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
