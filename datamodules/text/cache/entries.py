"""The cache's entries on disk. Each is a folder that is written once, and used only if it is whole."""

import hashlib
import json
import logging
import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock, Timeout
from lightning.pytorch.utilities import rank_zero_only

from datamodules.downloads import cache_folder
from datamodules.errors import InputError

KEPT_DAYS = 30  # since an entry was last used
_CHECKSUMS = "checksums.json"
_warn = rank_zero_only(logging.getLogger(__name__).warning)


def cached_entry(key: str, write: Callable[[Path], None]) -> Path:
    """Return the folder that is stored under a key. If there is no whole one, `write` first fills a new folder.

    Of several processes that want the same entry, one writes it while the others wait.
    """
    entry = _writable_root() / key
    if _is_whole(entry):
        return entry
    try:
        with _lock(entry):
            if not _is_whole(entry):
                _remove_unused(entry.parent)
                _write_whole(entry, write)
    except OSError as error:
        fix = "Free some space, or set GLASSFIT_CACHE to another folder"
        raise InputError(f"Cannot keep tokens in {entry.parent}: {error}. {fix}.") from error
    return entry


def _writable_root() -> Path:
    """Return the cache's folder, which only its owner may read, since it holds the data's text."""
    root = cache_folder() / "tokens"
    with suppress(OSError):
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
    return root if os.access(root, os.W_OK) else Path(_stand_in_for(root).name)


@cache
def _stand_in_for(root: Path) -> TemporaryDirectory:
    """Return a folder that lasts as long as this process, for a node without a home folder to write to."""
    _warn("Cannot write to %s, so tokens are not kept for the next run. GLASSFIT_CACHE names another folder.", root)
    return TemporaryDirectory(prefix="glassfit-")


def _lock(entry: Path) -> FileLock:
    """Return the entry's lock, and say so if taking it will mean a wait. A lock ends with its process."""
    lock = FileLock(entry.with_suffix(".lock"))
    with suppress(Timeout), lock.acquire(timeout=2):
        return lock
    _warn("Waiting for another process, which is tokenising the same data.")
    return lock


def _is_whole(entry: Path) -> bool:
    """Return whether an entry has all its files as they were written, and mark it as used."""
    try:
        os.utime(entry)
        return bool(json.loads((entry / _CHECKSUMS).read_bytes()) == _checksums(entry))
    except (OSError, ValueError):
        return False


def _checksums(folder: Path) -> dict[str, str]:
    checksums = {}
    for path in folder.iterdir():
        if path.name != _CHECKSUMS:
            with path.open("rb") as file:
                checksums[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
    return checksums


def _write_whole(entry: Path, write: Callable[[Path], None]) -> None:
    """Write an entry under another name and then rename it, in place of what a killed run or a fault has left."""
    for leftover in [entry, *entry.parent.glob(f"{entry.name}.*.partial")]:
        shutil.rmtree(leftover, ignore_errors=True)
    with TemporaryDirectory(prefix=f"{entry.name}.", suffix=".partial", dir=entry.parent) as staging:
        folder = Path(staging, entry.name)
        folder.mkdir()
        write(folder)
        (folder / _CHECKSUMS).write_text(json.dumps(_checksums(folder)))
        folder.rename(entry)


def _remove_unused(root: Path) -> None:
    """Delete the entries that no run has opened for `KEPT_DAYS`. A run that is still reading one can go on."""
    oldest_kept = time.time() - KEPT_DAYS * 24 * 3600
    for path in root.iterdir():
        with suppress(OSError):  # another process may be deleting it too
            if path.stat().st_mtime >= oldest_kept:
                continue
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()  # a lock
