"""The `columns` setting: giving a file's columns the names that its reader knows."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from datamodules.errors import InputError, setting
from datamodules.labels import GROUP_COLUMNS
from datamodules.rows import Row, is_blank
from datamodules.text.formats import ANSWERS, CONTEXTS, DOCUMENTS, LEADS, OPTIONS, REPLIES, SYSTEMS
from datamodules.text.messages import from_json
from datamodules.text.pairs import SIDES
from datamodules.text.purposes import THREAD_COLUMNS, VERDICTS

Columns = Mapping[str, str | None]  # by the name to read it under, a column or a path into one. None leaves it out
ColumnFit = Literal["required", "by_entry", "all_or_none"]

# Those whose cells a reader of rows for fine-tuning, of prompts or of pairs may look at.
LAYOUT_COLUMNS = frozenset(
    {
        *(*LEADS, *SYSTEMS, *CONTEXTS, *REPLIES, *ANSWERS, *OPTIONS, *DOCUMENTS, *SIDES, *VERDICTS, *GROUP_COLUMNS),
        *(*THREAD_COLUMNS, "role", "history", "tools", "functions", "label"),
    }
)


@dataclass(frozen=True)
class Renaming:
    """The `columns` setting, as it applies to one location.

    Args:
        sources: By the name to read it under, a column or a path into one.
        displaced: The columns that are left out, or that would be read instead of the renamed ones.
    """

    sources: dict[str, str]
    displaced: set[str]

    @classmethod
    def fit(cls, rows: Callable[[], Iterable[Row]], columns: Columns, location: str, fit: ColumnFit) -> "Renaming":
        """Find the entries that apply.

        Args:
            rows: Returns all the rows of the location.
            columns: The mapping.
            location: For messages.
            fit: What to do if the file lacks an entry's column. Under `required` that is refused, unless the file
                already has the entry's name. `by_entry` passes over that entry, and `all_or_none` over all.
        """
        left_out = {name.strip().lower() for name, source in columns.items() if source is None}
        sources = {}
        for given, source in columns.items():
            if source is None:
                continue
            name = given.strip().lower()
            path = source.strip().lower()
            if any(_look_up(row, path) is not None for row in rows()):
                sources[name] = path
            elif fit == "all_or_none":
                return cls({}, set())
            elif fit == "required" and not any(name in row for row in rows()):
                present = ", ".join(dict.fromkeys(column for row in rows() for column in row))
                raise InputError(f"{setting('data.columns')} names {source!r}, but {location} has only {present}.")
        return cls(sources, left_out | _rivals(set(sources)))

    def apply(self, row: Row) -> Row:
        """Rename a row's columns in place, set the displaced ones aside, and return the row."""
        cells = {name: _look_up(row, path) for name, path in self.sources.items()}
        for path in self.sources.values():
            row.pop(path if path in row else path.partition(".")[0], None)
        for column in [column for column in row if column in self.displaced]:
            if not is_blank(row.pop(column)):
                row.set_aside.append(column)
        row.update({name: cell for name, cell in cells.items() if cell is not None})
        return row


def columns_in_use(columns: Columns, present: Sequence[str]) -> Collection[str]:
    """Return those of a table's columns that are read under some layout, or that the `columns` setting names."""
    left_out = {name.strip().lower() for name, source in columns.items() if source is None}
    paths = {source.strip().lower() for source in columns.values() if source}
    named = paths | {path.partition(".")[0] for path in paths}
    return ((LAYOUT_COLUMNS - left_out) | named).intersection(present)


def require_effect(used: Collection[str], sources: Mapping[str, str], location: str) -> None:
    """Refuse an entry under a name that means nothing to the reader, such as a misspelled one."""
    known = {*LEADS, *SYSTEMS, *CONTEXTS, *REPLIES, *ANSWERS, *SIDES, "positive", "negative", "label", "desirable"}
    for name, source in sources.items():
        if name not in known and name not in used:
            raise InputError(
                f"{setting('data.columns')} would read {source!r} of {location} as {name!r}, which is not read. Use "
                "messages, "
                "system, instruction, question, prompt, input, completion, text, chosen, rejected or group."
            )


def _rivals(names: set[str]) -> set[str]:
    """Return the column names, with all others that serve the same purposes."""
    rivals = set(names)
    for synonyms in (SYSTEMS, (*REPLIES, *ANSWERS), GROUP_COLUMNS):
        if names.intersection(synonyms):
            rivals.update(synonyms)
    if leads := [lead for lead in LEADS if lead in names and lead not in ("input", "context")]:
        rivals.update(LEADS[: LEADS.index(leads[0])])
    return rivals


def _look_up(row: Row, path: str) -> Any:
    """Return the cell of a column, or the part of it that a path such as `answers.text.0` leads to.

    None if there is none.
    """
    if path in row:
        return row[path]
    column, *steps = path.split(".")
    cell = row.get(column)
    for step in steps:
        with suppress(ValueError):
            cell = from_json(cell)
        if isinstance(cell, dict):
            cell = next((part for key, part in cell.items() if key.strip().lower() == step), None)
        elif isinstance(cell, list) and step.isdecimal() and int(step) < len(cell):
            cell = cell[int(step)]
        else:
            return None
    return cell
