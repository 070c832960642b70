"""Rows from a file, a glob, a folder or the hub."""

import glob
from pathlib import Path

from datamodules.errors import InputError
from datamodules.hub import read_dataset
from datamodules.records import Files
from datamodules.tables import KINDS, READERS, PlacedRows, file_rows, kind_of


def read_rows(files: Files, location: str, source: str = "auto") -> PlacedRows:
    """Read a location's rows. `source` may name the kind of file, in place of its suffix."""
    path = Path(location).expanduser()
    if source != "hub" and not path.is_dir():
        if not path.is_file() and _is_glob(location):
            return _glob_rows(files, path, source)
        if path.is_file() or source in READERS or kind_of(path) in KINDS:
            return _file_rows(files, path, source)
    return read_dataset(files, location)


def _is_glob(location: str) -> bool:
    """Brackets after a colon are a slice of a split, as in `name:train[:10%]`."""
    return any(mark in location for mark in "*?") or ("[" in location and ":" not in location)


def _glob_rows(files: Files, pattern: Path, source: str) -> PlacedRows:
    matches = sorted(glob.glob(str(pattern), recursive=True))  # noqa: PTH207 (Path.glob takes no absolute pattern)
    paths = [Path(match) for match in matches if Path(match).is_file()]
    if not paths:
        raise InputError(f"No file matches {pattern}. Check the path.")
    for path in paths:
        yield from _file_rows(files, path, source)


def _file_rows(files: Files, path: Path, source: str) -> PlacedRows:
    return file_rows(files.read(path), str(path), source if source in READERS else None)
