"""The rows of JSON, JSON Lines, CSV, Parquet and text files, each with its place, such as "a.jsonl, line 3".

Files are parsed as their rows are asked for, so none has to fit in memory.
"""

import csv
import gzip
import io
import re
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum
from itertools import chain, product
from pathlib import Path
from typing import Any, BinaryIO, TextIO, cast

import pyarrow
import pyarrow.parquet

from datamodules.cells import csv_cell
from datamodules.errors import InputError
from datamodules.json_stream import parse_json_rows
from datamodules.limits import read_limit

Content = bytes | BinaryIO
PlacedRows = Iterator[tuple[str, Any]]
ColumnChoice = Callable[[Sequence[str]], Collection[str]]  # picks from a file's column names, in lower case
PARQUET_BATCH_ROWS = 64
_LONGEST_CSV_CELL = 2**31 - 1
_EXCEL_SEPARATOR = re.compile(r'"?sep=([^\r\n])"?[,;\t]*(?=[\r\n])', re.IGNORECASE)
_TABLE_START = re.compile(r'\[?\s*\{\s*"[^"]+"\s*:|\w+( \w+)?(\t\w+( \w+)?)+\r?\n')  # JSON, or a header with tabs


class Unread(Enum):
    """Stands for the cells of a Parquet column that was not unpacked, so that it is still named as not used."""

    CELL = "unread"


def json_rows(content: Content, name: str) -> PlacedRows:
    """Parse JSON Lines or a JSON array into rows, each with its place in the file."""
    with _open_text(content, name) as text:
        yield from parse_json_rows(text, name)


def csv_rows(content: Content, name: str, columns: Sequence[str] = (), *, keep_case: bool = False) -> PlacedRows:
    """Parse CSV into rows.

    The first line says whether commas, semicolons or tabs divide the cells, and unless `columns` are given, it is the
    header. Its names are put into lower case, unless `keep_case`.
    """
    csv.field_size_limit(_LONGEST_CSV_CELL)
    header = list(columns)
    place = f"{name}, line 1"
    with _open_text(content, name) as text:
        delimiter, lines = _find_delimiter(text, len(columns))
        reader = csv.reader(lines, delimiter=delimiter, strict=True)
        try:
            for cells in reader:
                if not "".join(cells).strip():
                    pass
                elif not header:
                    header = _read_header(place, cells, keep_case)
                elif len(cells) < len(header) or any(cells[len(header) :]):
                    fix = f"Put quotes around a cell that holds {delimiter!r} or a line break"
                    expected = "a row" if columns else "the header"
                    raise InputError(f"{place}: {len(cells)} cells, but {expected} has {len(header)}. {fix}.")
                else:
                    yield place, dict(zip(header, map(csv_cell, cells), strict=False))
                place = f"{name}, line {reader.line_num + 1}"
        except csv.Error as error:
            raise InputError(f"{place}: not valid CSV ({error}). Check its quotes.") from error


def _find_delimiter(text: TextIO, column_count: int) -> tuple[str, Iterator[str]]:
    """Return the mark that divides the cells, and all the lines, with a blank one in place of Excel's `sep=` line."""
    first_lines = [text.readline()]
    if declared := _EXCEL_SEPARATOR.match(first_lines[0]):
        return declared[1], chain(["\n"], text)
    while first_lines[-1].isspace():
        first_lines.append(text.readline())
    first = first_lines[-1].lstrip().rstrip("\n")
    # With known columns, the rarer marks go first: cells hold commas far more often.
    fitting = [
        mark for mark in "\t;," if len(next(csv.reader([first.rstrip(mark)], delimiter=mark), ())) == column_count
    ]
    return fitting[0] if fitting else max(",;\t", key=first.count), chain(first_lines, text)


def _read_header(place: str, cells: list[str], keep_case: bool) -> list[str]:
    header = [cell.strip() or f"column {number}" for number, cell in enumerate(cells, 1)]
    header = header if keep_case else [column.lower() for column in header]
    if twice := [column for column in header if header.count(column) > 1]:
        raise InputError(f"{place}: two columns are named {twice[0]!r}. Rename one.")
    return header


def parquet_rows(content: Content, name: str, choose_columns: ColumnChoice = list) -> PlacedRows:
    """Parse a Parquet file into rows, each with its place in the file. Only the chosen columns are unpacked."""
    try:
        file = pyarrow.parquet.ParquetFile(_as_stream(content), buffer_size=2**20, pre_buffer=False)
        columns = file.schema_arrow.names
        chosen = choose_columns([column.strip().lower() for column in columns])
        unpacked = [column for column in columns if column.strip().lower() in chosen]
        unread = {column: Unread.CELL if _may_hold_something(file.metadata, column) else None for column in columns}
        batches = file.iter_batches(PARQUET_BATCH_ROWS, columns=unpacked, use_threads=False)
        for number, cells in enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), 1):
            yield f"{name}, row {number}", unread | cells
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{name} is damaged, or is not a Parquet file.") from error


def _may_hold_something(metadata: pyarrow.parquet.FileMetaData, column: str) -> bool:
    """Return False if a Parquet file's statistics show that all of a column is null or empty."""
    paths = enumerate(metadata.schema.column(index).path for index in range(metadata.num_columns))
    leaves = [index for index, path in paths if path == column or path.startswith(f"{column}.")]
    for group, leaf in product(range(metadata.num_row_groups), leaves):
        statistics = metadata.row_group(group).column(leaf).statistics
        if statistics is None:
            return metadata.schema.column(leaf).logical_type.type != "UNKNOWN"  # the type of a column of nulls
        if statistics.num_values and statistics.max_raw != b"":
            return True
    return False


def text_rows(content: Content, name: str) -> PlacedRows:
    """Parse plain text into a row with a `text` for each line that is not blank, as `datasets` does."""
    with _open_text(content, name) as text:
        if _TABLE_START.match(text.read(2**16).lstrip()):
            raise InputError(f"{name} looks like a table, not like running text. End its name in .jsonl or .tsv.")
        text.seek(0)
        for number, line in enumerate(text, 1):
            if line.strip():
                yield f"{name}, line {number}", {"text": line.removesuffix("\n")}


READERS: dict[str, Callable[[Content, str], PlacedRows]] = {
    "jsonl": json_rows,
    "ndjson": json_rows,
    "json": json_rows,
    "csv": csv_rows,
    "tsv": csv_rows,
    "parquet": parquet_rows,
}
KINDS = READERS | {"txt": text_rows}


def kind_of(path: Path) -> str:
    """Return the suffix that tells how to parse a file: `jsonl` for a.JSONL and for a.jsonl.gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix.removeprefix(".")


def file_rows(path: Path, name: str, kind: str | None = None, choose_columns: ColumnChoice = list) -> PlacedRows:
    """Parse a file as `kind`, by default the one that `name` tells. A .gz file is unpacked on the way."""
    kind = kind or kind_of(Path(name))
    if kind not in KINDS:
        raise InputError(f"Cannot tell what kind of file {name} is. Unpack it, or end its name in .jsonl or .csv.")
    is_packed = name.lower().endswith(".gz")
    if is_packed:
        _check_archive(path, name)
    with cast(BinaryIO, gzip.open(path)) if is_packed else path.open("rb") as stream:
        yield from parquet_rows(stream, name, choose_columns) if kind == "parquet" else KINDS[kind](stream, name)


def _check_archive(path: Path, name: str) -> None:
    """Refuse a gzip file that is damaged, or that unpacks to more than the limit."""
    limit = read_limit("GLASSFIT_MAX_UNPACKED_MB")
    try:
        with gzip.open(path) as archive:
            while archive.read(2**20):
                if archive.tell() > limit * 2**20:
                    raise InputError(f"{name} unpacks to over {limit} MiB. Raise GLASSFIT_MAX_UNPACKED_MB.")
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{name} is damaged, or is not a gzip file.") from error


def decode_text(content: bytes, name: str) -> str:
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise _not_utf8(io.BytesIO(content), name) from error


@contextmanager
def _open_text(content: Content, name: str) -> Iterator[TextIO]:
    """Yield the content as UTF-8 text, with "\\n" for every kind of line break."""
    stream = _as_stream(content)
    with io.TextIOWrapper(stream, "utf-8-sig") as text:
        try:
            yield text
        except UnicodeDecodeError as error:
            raise _not_utf8(stream, name) from error


def _not_utf8(stream: BinaryIO, name: str) -> InputError:
    stream.seek(0)
    lines = enumerate(stream, 1)
    number = next(number for number, line in lines if line.decode(errors="ignore").encode() != line)
    return InputError(f"{name}, line {number}: not UTF-8 text. Save the file as UTF-8.")


def _as_stream(content: Content) -> BinaryIO:
    return io.BytesIO(content) if isinstance(content, bytes) else content
