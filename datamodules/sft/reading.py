"""Examples from a file, a folder or the hub."""

from collections.abc import Callable
from typing import Any

from datamodules.errors import InputError
from datamodules.locations import read_rows
from datamodules.records import Files
from datamodules.sft.formats import FORMATS, read_example


def read_examples(
    files: Files, location: str, source: str = "auto", read: Callable[..., Any] = read_example
) -> list[Any]:
    """`source` may name the kind of file, in place of its suffix, or the rows' format, in place of their keys."""
    only = source if source in FORMATS else None
    examples = [read(place, row, only) for place, row in read_rows(files, location, source)]
    if not examples:
        raise InputError(f"{location} holds no rows.")
    return examples
