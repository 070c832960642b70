"""Cells that keep what parsing would lose: how a number was written, and that a spreadsheet failed to compute one."""

import re
from typing import Any

SPREADSHEET_ERROR = re.compile(r"#(div/0|value|ref|num|null|spill|calc|error)!|#name\?|err:\d{3}", re.IGNORECASE)


class WrittenNumber(float):
    """A JSON number that Python would spell otherwise, such as 1.10 or 1e3. Read as text, it is spelled as written."""

    written: str

    def __repr__(self) -> str:
        return self.written


class FailedFormula(str):
    """A CSV cell that holds only a spreadsheet's error, such as #NAME?. It is refused where it is read as text."""

    __slots__ = ()


def csv_cell(text: str) -> str:
    return FailedFormula(text) if text == "#N/A" or SPREADSHEET_ERROR.fullmatch(text) else text


def plain_numbers(value: Any) -> Any:
    """Return a copy with an ordinary float for each `WrittenNumber`, at every depth."""
    return _replace_numbers(value, float)


def numbers_as_written(value: Any) -> Any:
    """Return a copy with its own spelling, as text, for each `WrittenNumber`. So it reads the same once saved again."""
    return _replace_numbers(value, str)


def _replace_numbers(value: Any, kind: type) -> Any:
    if isinstance(value, dict):
        return {key: _replace_numbers(item, kind) for key, item in value.items()}
    if isinstance(value, list):
        return [_replace_numbers(item, kind) for item in value]
    return kind(value) if isinstance(value, WrittenNumber) else value


class RepeatedKeyError(ValueError):
    """A JSON object gives one key two values."""


def _parse_float(written: str) -> float:
    if repr(float(written)) == written:
        return float(written)
    number = WrittenNumber(written)
    number.written = written
    return number


def _parse_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    parsed = dict(pairs)
    if len(parsed) < len(pairs):
        for key, value in pairs:
            if value is not parsed[key] and value != parsed[key]:
                raise RepeatedKeyError(f"two keys are named {key!r}. Rename or remove one")
    return parsed


JSON_HOOKS: dict[str, Any] = {"parse_float": _parse_float, "object_pairs_hook": _parse_object}
