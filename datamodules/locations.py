"""Rows from a file, a folder or the hub."""

import hashlib
import re
from pathlib import Path

from datamodules.errors import InputError
from datamodules.records import Files
from datamodules.tables import READERS, PlacedRows

_DATASET = re.compile(r"(?P<name>.+?)(?::(?P<subset>[\w.-]+))??(?::(?P<split>[\w.+-]+|\w+\[.*\]))?")
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")


def read_rows(files: Files, location: str, source: str = "auto") -> PlacedRows:
    path = Path(location).expanduser()
    kind = source if source in READERS else path.suffix.lower().removeprefix(".")
    if source == "hub" or (not path.is_file() and kind not in READERS):
        return _dataset_rows(files, location)
    if kind not in READERS:
        raise InputError(f"Cannot tell what kind of file {path} is. Unpack it, or end its name in .jsonl or .csv.")
    return READERS[kind](files.read(path), str(path))


def _dataset_rows(files: Files, location: str) -> PlacedRows:
    """`name`, `name:split` or `name:subset:split`, where the name is a hub id or a folder laid out like the hub's."""
    parts = _DATASET.fullmatch(location)
    assert parts is not None
    folder = Path(parts["name"]).expanduser()
    if not folder.is_dir() and not _HUB_ID.fullmatch(parts["name"]):
        raise InputError(f"Cannot read {location}: there is no such file or folder, and a hub id is owner/name.")
    import datasets  # slow to import, and only this needs it

    name = str(folder) if folder.is_dir() else parts["name"]
    try:
        dataset = datasets.load_dataset(name, parts["subset"], split=parts["split"] or "train")
    except Exception as error:  # it raises the errors of the hub, the network and each file parser
        cause = " ".join(str(error.__cause__ or error).split())[:200]
        tried = "" if folder.is_dir() else " is no folder, and as a hub id"
        raise InputError(f"The data set {location}{tried} does not load: {cause}") from error
    digest = hashlib.sha256()
    for number, row in enumerate(dataset, 1):
        digest.update(repr(row).encode())
        yield f"{location}, row {number}", row
    files.digests[location] = digest.hexdigest()
