"""Rows from a file, a glob, a folder or the hub."""

import glob
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from datamodules.errors import InputError
from datamodules.hub import local_folder, open_dataset
from datamodules.records import Files
from datamodules.tables import KINDS, READERS, ColumnChoice, PlacedRows, file_rows, kind_of


@dataclass(frozen=True)
class Location:
    """Rows that stay on disk.

    Args:
        rows: Parses them anew at each call, as they are asked for. It takes the choice of Parquet columns to unpack.
        digest: Changes whenever they do.
    """

    rows: Callable[[ColumnChoice], PlacedRows]
    digest: str


def open_location(files: Files, location: str, source: str = "auto") -> Location:
    """Find a location's rows, and record their digests.

    Args:
        files: Keeps the record.
        location: A file, a glob, a folder or a hub id.
        source: May name the kind of file, in place of its suffix.
    """
    kind = source if source in READERS else None
    if source != "hub" and (paths := _find_files(location, kind)):
        digests = [f"{path.name} {files.take_digest(path)}" for path in paths]
        return Location(partial(_rows_of_files, paths, kind), "\n".join(digests))
    rows = open_dataset(files, location, kind)
    return Location(rows, files.digests[location])


def read_rows(files: Files, location: str, source: str = "auto") -> PlacedRows:
    """Read a location's rows. `source` may name the kind of file, in place of its suffix."""
    return open_location(files, location, source).rows(list)


def absolute_location(location: str) -> str:
    """Return a file, a glob or a folder's split, as it is found from any working folder.

    Any other name stays as it is.
    """
    path = Path(location).expanduser()
    if location and path.exists():
        return str(path.absolute())
    if _is_glob(location) and _matches(path):
        return str(Path(glob.escape(str(Path.cwd()))) / path)
    if folder := local_folder(location):
        return f"{Path(folder).expanduser().absolute()}{location.removeprefix(folder)}"
    return location


def _is_glob(location: str) -> bool:
    """Return whether a location is a glob. Brackets after a colon are a slice of a split, as in `name:train[:10%]`."""
    return any(mark in location for mark in "*?") or ("[" in location and ":" not in location)


def _matches(pattern: Path) -> list[Path]:
    matched_paths = sorted(glob.glob(str(pattern), recursive=True))  # noqa: PTH207 (Path.glob takes no absolute pattern)
    return [path for path in map(Path, matched_paths) if path.is_file()]


def _find_files(location: str, kind: str | None) -> list[Path]:
    """Return the file or the glob's files that a location names. A folder or a hub id gives none."""
    path = Path(location).expanduser()
    if path.is_file() or path.is_fifo():
        return [path]
    if local_folder(location):
        return []
    if not _is_glob(location):
        return [path] if kind or kind_of(path) in KINDS else []
    if not (paths := _matches(path)):
        raise InputError(f"No file matches {path}. Check the path.")
    return paths


def _rows_of_files(paths: list[Path], kind: str | None, choose_columns: ColumnChoice) -> PlacedRows:
    for path in paths:
        yield from file_rows(path, str(path), kind, choose_columns)
