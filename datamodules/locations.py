"""Rows from a file, a glob, a folder or the hub."""

import glob
from pathlib import Path

from datamodules.errors import InputError
from datamodules.hub import local_folder, read_dataset
from datamodules.records import Files
from datamodules.tables import KINDS, READERS, PlacedRows, file_rows, kind_of


def read_rows(files: Files, location: str, source: str = "auto") -> PlacedRows:
    """Read a location's rows. `source` may name the kind of file, in place of its suffix."""
    path = Path(location).expanduser()
    if source != "hub" and (path.is_file() or not local_folder(location)):
        if not path.is_file() and _is_glob(location):
            return _glob_rows(files, path, source)
        if path.is_file() or source in READERS or kind_of(path) in KINDS:
            return _file_rows(files, path, source)
    return read_dataset(files, location, source if source in READERS else None)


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


def _glob_rows(files: Files, pattern: Path, source: str) -> PlacedRows:
    paths = _matches(pattern)
    if not paths:
        raise InputError(f"No file matches {pattern}. Check the path.")
    for path in paths:
        yield from _file_rows(files, path, source)


def _file_rows(files: Files, path: Path, source: str) -> PlacedRows:
    return file_rows(files.read(path), str(path), source if source in READERS else None)
