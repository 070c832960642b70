"""A row of a user's file, which remembers the columns that were read so that the others can be named."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from datamodules.errors import InputError
from datamodules.labels import GROUP_COLUMNS, read_group


def fold_keys(cells: Any) -> dict[str, Any]:
    """Return the cells under keys in lower case, without nulls. Raises ValueError if that would lose one."""
    if not isinstance(cells, dict):
        raise ValueError(f"expected a JSON object, found {json.dumps(cells, default=str)[:40]}")
    folded: dict[str, Any] = {}
    for key, cell in cells.items():
        name = key.strip().lower()
        if cell is None:
            continue
        if name in folded and folded[name] != cell:
            raise ValueError(f"two keys are named {name!r}, letter case aside. Rename one")
        folded[name] = cell
    return folded


def is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str | list | dict) and not cell)


class Row(dict[str, Any]):
    """Cells by column name in lower case, without nulls.

    Attributes:
        place: Where the row stands, such as "a.jsonl, line 3".
        used: The columns that a reader has taken.
        set_aside: What was taken out of the row unread, such as a key of one of its messages.
        templated: A plain `prompt` of this file needs the chat template, so that all of them get it.
        whole_sides: In every pair of this file that has a question, both sides repeat that question. The sides are
            then whole texts, prompt included. If false, a side that repeats its question is a reply that quotes it.
        binary_label: No `label` in this file is other than true or false in some spelling, such as 1 or 0.
    """

    def __init__(self, place: str, cells: Any) -> None:
        try:
            super().__init__(fold_keys(cells))
        except ValueError as error:
            raise InputError(f"{place}: {error}.") from error
        self.place = place
        self.used: set[str] = set()
        self.set_aside: list[str] = []
        self.templated = False
        self.whole_sides = True
        self.binary_label = True

    @classmethod
    def of(cls, place: str, cells: Any) -> "Row":
        """Wrap cells in a Row.

        A Row is returned as it is, so that all its readers add to one record of what was used.
        """
        return cells if isinstance(cells, Row) else cls(place, cells)

    def find(self, names: Iterable[str]) -> str | None:
        """Return the first of these columns that is not blank."""
        return next((name for name in names if not is_blank(self.get(name))), None)

    def take(self, name: str) -> Any:
        self.used.add(name)
        return self.get(name)

    def take_group(self) -> str | None:
        column = self.find(GROUP_COLUMNS)
        return read_group(self.place, column, self.take(column)) if column else None


def spell_groups_alike(rows: Iterable[Row], column: str = "group") -> None:
    """Put each row's group under `column`, as the group's first row spells it, for names that users see again.

    A row without that column may name its group under `group` or `group_id`.
    """
    spellings: dict[str | None, str] = {None: ""}
    for row in rows:
        if group_column := row.find([column, *GROUP_COLUMNS]):
            cell = row.take(group_column)
            row[column] = spellings.setdefault(read_group(row.place, group_column, cell), str(cell).strip())


def unused_columns(rows: Iterable[Row], original_names: Mapping[str, str] | None = None) -> list[str]:
    """Return the columns that hold something which no reader took, in any of the rows, as their file names them."""
    original_names = original_names or {}
    unused: dict[str, None] = {}
    for row in rows:
        unread = [name for name, cell in row.items() if name not in row.used and not is_blank(cell)]
        unused |= dict.fromkeys([*(original_names.get(name, name) for name in unread), *row.set_aside])
    return list(unused)


def require_columns(place: str, row: Mapping[str, Any], names: Sequence[str]) -> None:
    """Refuse a table's row that lacks any of these columns, as when one was renamed."""
    if missing := [name for name in names if name not in row]:
        present = ", ".join(filter(None, row))
        raise InputError(
            f"{place}: there is no column {missing[0]!r}, only {present}. Give it that name in the header."
        )
