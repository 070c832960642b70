"""Examples from a file, a folder or the hub, with an account of all that was not read."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from datamodules.errors import InputError
from datamodules.labels import read_label, truth_of
from datamodules.locations import read_rows
from datamodules.records import Files
from datamodules.rows import Row, unused_columns
from datamodules.text.columns import Columns, rename_columns, require_effect
from datamodules.text.formats import FORMATS, adds_to_prompt, read_example
from datamodules.text.pairs import needs_its_prompt
from datamodules.text.purposes import Skipped, read_to_learn
from datamodules.text.version1 import find_misread_row


def read_examples(
    files: Files,
    location: str,
    source: str = "auto",
    read: Callable[..., Any] = read_example,
    columns: Columns | None = None,
    *,
    optional_columns: bool = False,
    unused_note: str = "",
) -> list[Any]:
    """Read every row of a location, and report to `files` the columns not used and the rows left out.

    Args:
        files: Keeps the record.
        location: A file, a glob, a folder or a hub id.
        source: May name the kind of file, in place of its suffix, or the rows' format, in place of their keys.
        read: Makes an example, or a `Skipped`, of a place, a row and the format's name.
        columns: The names to give the file's columns, as in `{"prompt": "question"}`. None leaves a column out.
        optional_columns: Pass over the entries of `columns` that the file has no column for.
        unused_note: Follows the names of the unused columns.
    """
    rows = [Row(place, cells) for place, cells in read_rows(files, location, source)]
    if not rows:
        raise InputError(f"{location} holds no rows.")
    renamed = rename_columns(rows, columns or {}, location, optional=optional_columns)
    _settle_for_all(rows)
    results = [read(row.place, row, source if source in FORMATS else None) for row in rows]
    examples = [result for result in results if not isinstance(result, Skipped)]
    skipped = Counter(result.reason for result in results if isinstance(result, Skipped))
    if not examples:
        reasons = ", and ".join(f"{count:,} {reason}" for reason, count in skipped.items())
        raise InputError(f"{location} has no row to use: {reasons}.")
    require_effect(rows, renamed, location)
    kept = [row for row, result in zip(rows, results, strict=True) if not isinstance(result, Skipped)]
    unused = [renamed.get(column, column) for column in unused_columns(kept)]
    files.report(location, unused, skipped, unused_note)
    if misread := find_misread_row(rows, results, learning=read is read_to_learn):
        files.misread_by_version_1[location] = misread
    return examples


def _settle_for_all(rows: Sequence[Row]) -> None:
    """Decide what one row cannot tell, so that all the rows of a file are read alike."""
    templated = any(map(adds_to_prompt, rows))
    whole_sides = not any(map(needs_its_prompt, rows))
    binary_label = all(map(_may_be_verdict, rows))
    for row in rows:
        row.templated = templated
        row.whole_sides = whole_sides
        row.binary_label = binary_label


def _may_be_verdict(row: Row) -> bool:
    try:
        label = read_label(row.place, "label", row.get("label"))
    except InputError:  # the reader that needs the label says so
        return False
    return label is None or truth_of(label) is not None
