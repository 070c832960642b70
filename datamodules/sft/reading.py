"""Examples from a file, a folder or the hub."""

from collections.abc import Callable, Mapping
from typing import Any

from datamodules.errors import InputError
from datamodules.locations import read_rows
from datamodules.records import Files
from datamodules.rows import Row
from datamodules.sft.formats import FORMATS, read_example


def read_examples(
    files: Files,
    location: str,
    source: str = "auto",
    read: Callable[..., Any] = read_example,
    columns: Mapping[str, str | None] | None = None,
) -> list[Any]:
    """`source` may name the kind of file, in place of its suffix, or the rows' format, in place of their keys."""
    only = source if source in FORMATS else None
    rows = [Row(place, cells) for place, cells in read_rows(files, location, source)]
    for row in rows:
        row.update({name: row.get(column.lower()) if column else None for name, column in (columns or {}).items()})
    examples = [read(row.place, row, only) for row in rows]
    if not examples:
        raise InputError(f"{location} holds no rows.")
    return examples
