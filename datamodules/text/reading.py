"""Examples from a file, a folder or the hub, with an account of all that was not read."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import starmap
from typing import Any

from datamodules.errors import InputError
from datamodules.labels import read_label, truth_of
from datamodules.locations import Location, absolute_location, open_location
from datamodules.records import Files
from datamodules.rows import Row, unused_columns
from datamodules.tables import ColumnChoice
from datamodules.text.columns import ColumnFit, Columns, Renaming, columns_in_use, require_effect
from datamodules.text.formats import FORMATS, adds_to_prompt, read_example
from datamodules.text.pairs import lacks_a_prompt, needs_its_prompt
from datamodules.text.purposes import Skipped, read_to_learn
from datamodules.text.version1 import find_misread_row


@dataclass
class Account:
    """What became of some of a location's rows and columns.

    Args:
        examples: How many rows gave an example.
        skipped: How many were left out, by reason.
        used: The columns that were read.
        unused: The columns of the examples' rows that hold something and were not read.
        renamed: The entries of the `columns` setting that applied.
        misread: The first row that format version 1 read otherwise, and how.
    """

    examples: int = 0
    skipped: dict[str, int] = field(default_factory=dict)
    used: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    renamed: dict[str, str] = field(default_factory=dict)
    misread: str | None = None

    def add(self, later: "Account") -> None:
        """Add the account of the rows that follow."""
        self.examples += later.examples
        self.skipped = Counter(self.skipped) + Counter(later.skipped)
        self.used = sorted({*self.used, *later.used})
        self.unused = list(dict.fromkeys([*self.unused, *later.unused]))
        self.misread = self.misread or later.misread


@dataclass(frozen=True)
class RowReader:
    """Reads any of one location's rows, all in the same way. `Row` describes the last three fields."""

    read: Callable[..., Any]
    only_format: str | None
    choose_columns: ColumnChoice  # those of a Parquet file that it needs
    renaming: Renaming
    templated: bool
    whole_sides: bool
    binary_label: bool

    def read_rows(self, placed_rows: Iterable[tuple[str, Any]]) -> tuple[list[Any], Account]:
        """Return the examples of these rows, and the account of them."""
        rows = list(starmap(self._prepare, placed_rows))
        results = [self.read(row.place, row, self.only_format) for row in rows]
        kept = [row for row, result in zip(rows, results, strict=True) if not isinstance(result, Skipped)]
        account = Account(
            examples=len(kept),
            skipped=Counter(result.reason for result in results if isinstance(result, Skipped)),
            used=sorted(set().union(*(row.used for row in rows))),
            unused=unused_columns(kept, self.renaming.sources),
            renamed=self.renaming.sources,
            misread=find_misread_row(rows, results, learning=self.read is read_to_learn),
        )
        return [result for result in results if not isinstance(result, Skipped)], account

    def _prepare(self, place: str, cells: Any) -> Row:
        row = self.renaming.apply(Row(place, cells))
        row.templated = self.templated
        row.whole_sides = self.whole_sides
        row.binary_label = self.binary_label
        return row


@dataclass(frozen=True)
class ExampleFile:
    """A location, and how its rows become examples.

    Args:
        files: Keeps the record of what was read.
        name: A file, a glob, a folder or a hub id.
        source: May name the kind of file, in place of its suffix, or the rows' format, in place of their keys.
        read: Makes an example, or a `Skipped`, of a place, a row and the format's name.
        columns: The names to give the file's columns, as in `{"prompt": "question"}`. None leaves a column out.
        column_fit: What to do if the file lacks one of those columns. See `Renaming.fit`.
        unused_note: Follows the names of the unused columns.
        every_column: Whether `read` may take any column. If not, a Parquet file's others are not unpacked.
    """

    files: Files
    name: str
    source: str = "auto"
    read: Callable[..., Any] = read_example
    columns: Columns | None = None
    column_fit: ColumnFit = "required"
    unused_note: str = ""
    every_column: bool = True

    @cached_property
    def location(self) -> Location:
        return open_location(self.files, self.name, self.source)

    @property
    def identity(self) -> tuple[object, ...]:
        """All that the examples depend on, but for `read`."""
        return absolute_location(self.name), self.location.digest, self.source, self.columns, self.column_fit

    def read_all(self) -> list[Any]:
        """Return all the examples, and report the columns not used and the rows left out."""
        reader, _ = self.survey()
        examples, account = reader.read_rows(self.location.rows(reader.choose_columns))
        self.report(account)
        return examples

    def survey(self) -> tuple[RowReader, int]:
        """Go through the rows to decide what one row cannot tell. Return the reader for them, and their number."""
        if next(self.location.rows(self._choose_columns), None) is None:
            raise InputError(f"{self.name} holds no rows.")
        renaming = Renaming.fit(self._rows, self.columns or {}, self.name, self.column_fit)
        templated = False
        whole_sides = True
        binary_label = True
        may_hide_prompt = False
        row_count = 0
        for row in map(renaming.apply, self._rows()):
            templated = templated or adds_to_prompt(row)
            whole_sides = whole_sides and not needs_its_prompt(row)
            binary_label = binary_label and _may_be_verdict(row)
            may_hide_prompt = may_hide_prompt or lacks_a_prompt(row)
            row_count += 1
        only_format = self.source if self.source in FORMATS else None
        choose_columns = list if may_hide_prompt else self._choose_columns
        reader = RowReader(self.read, only_format, choose_columns, renaming, templated, whole_sides, binary_label)
        return reader, row_count

    def report(self, account: Account) -> None:
        """Tell `files` what was not read, by the account of all the rows. Refuse a location that gave no example."""
        if not account.examples:
            reasons = ", and ".join(f"{count:,} {reason}" for reason, count in account.skipped.items())
            raise InputError(f"{self.name} has no row to use: {reasons}.")
        require_effect(account.used, account.renamed, self.name)
        self.files.report(self.name, account.unused, account.skipped, self.unused_note)
        if account.misread:
            self.files.misread_by_version_1[self.name] = account.misread

    def require_unchanged(self) -> None:
        """Refuse a location whose rows no longer have the digest that they had when it was opened."""
        if open_location(self.files, self.name, self.source).digest != self.location.digest:
            raise InputError(f"{self.name} changed while it was being read. Start again once it is complete.")

    def _choose_columns(self, present: Sequence[str]) -> Collection[str]:
        return present if self.every_column else columns_in_use(self.columns or {}, present)

    def _rows(self) -> Iterable[Row]:
        return starmap(Row, self.location.rows(self._choose_columns))


def read_examples(
    files: Files,
    location: str,
    source: str = "auto",
    read: Callable[..., Any] = read_example,
    columns: Columns | None = None,
    *,
    column_fit: ColumnFit = "required",
) -> list[Any]:
    """Read every row of a location into memory. `ExampleFile` describes the arguments."""
    return ExampleFile(files, location, source, read, columns, column_fit).read_all()


def _may_be_verdict(row: Row) -> bool:
    if "label" not in row:
        return True
    try:
        label = read_label(row.place, "label", row["label"])
    except InputError:  # the reader that needs the label says so
        return False
    return label is None or truth_of(label) is not None
