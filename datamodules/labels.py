"""Labels and groups, read alike by every reader whether JSON, pandas or a spreadsheet wrote them."""

import re
import unicodedata
from typing import Any

from datamodules.cells import SPREADSHEET_ERROR, plain_numbers
from datamodules.errors import InputError

GROUP_COLUMNS = ("group", "group_id", "group id")
Label = str | int | float

_MISSING = {"", "nan", "na", "n/a", "#n/a", "<na>", "null"}
_TRUTH_VALUES: dict[Label, bool] = {
    **dict.fromkeys([1, "true", "t", "yes", "y", "on"], True),
    **dict.fromkeys([0, "false", "f", "no", "n", "off"], False),
}


def read_label(place: str, column: str, cell: Any) -> Label | None:
    """Read a class, or None if the cell is blank or NA. 7, "7.0" and " 7" are one class, as are "bad" and "Bad."."""
    if isinstance(cell, list | dict):
        raise InputError(f"{place}: {column} must be one value, not a list or an object.")
    text = "" if cell is None else " ".join(unicodedata.normalize("NFKC", str(plain_numbers(cell))).lower().split())
    if SPREADSHEET_ERROR.fullmatch(text) or re.fullmatch("#{3,}", text):
        raise InputError(f"{place}: {column} is {cell!r}, which is a spreadsheet's error. Fix the cell, or empty it.")
    text = text.rstrip(". ") or text
    if re.fullmatch(r"-?\d+(\.0*)?", text):
        return int(text.partition(".")[0])
    if re.fullmatch(r"-?\d*\.?\d+(e[-+]\d+)?", text):
        number = float(text)
        return int(number) if number.is_integer() else number
    return None if text in _MISSING else text


def truth_of(label: Label | None) -> bool | None:
    """Return the truth value that a label spells, or None if it spells none."""
    return None if label is None else _TRUTH_VALUES.get(label)


def read_boolean(place: str, column: str, cell: Any) -> bool | None:
    """Read a label that must be true or false, in any usual spelling. None if the cell is blank or NA."""
    label = read_label(place, column, cell)
    if label is not None and truth_of(label) is None:
        raise InputError(f"{place}: {column} is {cell!r}. Give 1 or 0, or true or false.")
    return truth_of(label)


def read_group(place: str, column: str, cell: Any) -> str | None:
    """Read the name of a group whose rows stay on one side of a split, or None if the cell is blank or NA."""
    label = read_label(place, column, str(cell) if isinstance(cell, list | dict) else cell)
    return None if label is None else str(label)
