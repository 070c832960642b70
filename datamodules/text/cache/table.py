"""An Arrow file of the cache, read a row at a time through a memory map."""

import mmap
from pathlib import Path
from typing import Any

import pyarrow

from datamodules.sequences import LazySequence

CachedRow = dict[str, Any]  # Arrow's scalars, by column
RELEASE_EVERY_ROWS = 512


class CachedTable(LazySequence[CachedRow]):
    """The rows of a file that `datasets.Dataset.from_file` opens too. A node's ranks share one copy of its pages."""

    def __init__(self, path: Path) -> None:
        from datasets.table import InMemoryTable  # slow to import, and not every command needs it

        self._path = path
        with path.open("rb") as file:
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._table = InMemoryTable.from_buffer(pyarrow.py_buffer(self._map))
        self._columns = self._table.column_names
        self._length = len(self._table)
        self._release_pages()

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return CachedTable, (self._path,)

    def __len__(self) -> int:
        return self._length

    def item(self, index: int) -> CachedRow:
        self._rows_read += 1
        if self._rows_read > RELEASE_EVERY_ROWS:
            self._release_pages()
        row = self._table.fast_slice(index, 1)
        return {name: column[0] for name, column in zip(self._columns, row.columns, strict=True)}

    def _release_pages(self) -> None:
        """Unmap the pages that were read. They stay in the system's cache, but no longer count as this process's.

        Otherwise each rank would seem to grow by the whole file in an epoch, and a scheduler might end the job.
        """
        self._rows_read = 0
        if hasattr(mmap, "MADV_DONTNEED"):
            self._map.madvise(mmap.MADV_DONTNEED)
