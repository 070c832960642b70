"""The rows of JSON, JSON Lines, CSV, Parquet and text files, each with its place, such as "a.jsonl, line 3"."""

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from datamodules.cells import JSON_HOOKS, RepeatedKeyError, csv_cell
from datamodules.errors import InputError
from datamodules.limits import read_limit

PlacedRows = Iterator[tuple[str, Any]]
_SPACE = re.compile(r"\s*")
_EXCEL_SEPARATOR = re.compile(r'"?sep=([^\r\n])"?[,;\t]*(?=[\r\n])', re.IGNORECASE)
_TABLE_START = re.compile(r'\[?\s*\{\s*"[^"]+"\s*:|\w+( \w+)?(\t\w+( \w+)?)+\r?\n')  # JSON, or a header with tabs


def json_rows(content: bytes, name: str) -> PlacedRows:
    """Parse JSON Lines or a JSON array into rows, each with its place in the file."""
    text = decode_text(content, name)
    decoder = json.JSONDecoder(**JSON_HOOKS)
    end = 0
    line = 1
    counted = 0
    while (start := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line = line + text.count("\n", counted, start)
        counted = start
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            where = f"{error.msg}: line {error.lineno}, column {error.colno}"
            raise InputError(f"{name}, line {line}: not valid JSON ({where}).") from error
        except RepeatedKeyError as error:
            raise InputError(f"{name}, line {line}: {error}.") from error
        except RecursionError as error:
            raise InputError(f"{name}, line {line}: the JSON is nested too deeply.") from error
        if isinstance(value, list):
            yield from ((f"{name}, row {number}", row) for number, row in enumerate(value, 1))
        else:
            yield f"{name}, line {line}", value


def csv_rows(content: bytes, name: str, columns: Sequence[str] = (), *, keep_case: bool = False) -> PlacedRows:
    """Parse CSV into rows.

    The first line says whether commas, semicolons or tabs divide the cells, and unless `columns` are given, it is the
    header. Its names are put into lower case, unless `keep_case`.
    """
    text = decode_text(content, name)
    if declared := _EXCEL_SEPARATOR.match(text):
        text = text[declared.end() :]
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    first = text.lstrip().partition("\n")[0].rstrip("\r").partition("\r")[0]
    header = list(columns)

    # With known columns, the rarer marks go first: cells hold commas far more often.
    fitting = [
        mark for mark in "\t;," if len(next(csv.reader([first.rstrip(mark)], delimiter=mark), ())) == len(header)
    ]
    delimiter = fitting[0] if fitting else max(",;\t", key=first.count)
    delimiter = declared[1] if declared else delimiter
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, strict=True)
    place = f"{name}, line 1"
    try:
        for cells in reader:
            if not "".join(cells).strip():
                pass
            elif not header:
                header = [cell.strip() or f"column {number}" for number, cell in enumerate(cells, 1)]
                header = header if keep_case else [column.lower() for column in header]
                if twice := [column for column in header if header.count(column) > 1]:
                    raise InputError(f"{place}: two columns are named {twice[0]!r}. Rename one.")
            elif len(cells) < len(header) or any(cells[len(header) :]):
                fix = f"Put quotes around a cell that holds {delimiter!r} or a line break"
                expected = "a row" if columns else "the header"
                raise InputError(f"{place}: {len(cells)} cells, but {expected} has {len(header)}. {fix}.")
            else:
                yield place, dict(zip(header, map(csv_cell, cells), strict=False))
            place = f"{name}, line {reader.line_num + 1}"
    except csv.Error as error:
        raise InputError(f"{place}: not valid CSV ({error}). Check its quotes.") from error


def parquet_rows(content: bytes, name: str) -> PlacedRows:
    """Parse a Parquet file into rows, each with its place in the file."""
    try:
        rows = pyarrow.parquet.read_table(pyarrow.BufferReader(content)).to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{name} is damaged, or is not a Parquet file.") from error
    yield from ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))


def text_rows(content: bytes, name: str) -> PlacedRows:
    """Parse plain text into a row with a `text` for each line that is not blank, as `datasets` does."""
    text = decode_text(content, name)
    if _TABLE_START.match(text.lstrip()):
        raise InputError(f"{name} looks like a table, not like running text. End its name in .jsonl or .tsv.")
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if line.strip():
            yield f"{name}, line {number}", {"text": line.removesuffix("\n")}


READERS: dict[str, Callable[[bytes, str], PlacedRows]] = {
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


def file_rows(content: bytes, name: str, kind: str | None = None) -> PlacedRows:
    """Parse a file as `kind`, by default the one that its name tells. A .gz file is unpacked first."""
    kind = kind or kind_of(Path(name))
    if kind not in KINDS:
        raise InputError(f"Cannot tell what kind of file {name} is. Unpack it, or end its name in .jsonl or .csv.")
    return KINDS[kind](_unpack(content, name) if name.lower().endswith(".gz") else content, name)


def _unpack(content: bytes, name: str) -> bytes:
    limit = read_limit("GLASSFIT_MAX_UNPACKED_MB")
    unpacked = io.BytesIO()
    try:
        with gzip.open(io.BytesIO(content)) as archive:
            while block := archive.read(2**20):
                unpacked.write(block)
                if unpacked.tell() > limit * 2**20:
                    raise InputError(f"{name} unpacks to over {limit} MiB. Raise GLASSFIT_MAX_UNPACKED_MB.")
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{name} is damaged, or is not a gzip file.") from error
    return unpacked.getvalue()


def decode_text(content: bytes, name: str) -> str:
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{name}, line {line}: not UTF-8 text. Save the file as UTF-8.") from error
