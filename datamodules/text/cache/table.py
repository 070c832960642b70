"""An Arrow file of the cache, read a row at a time through a memory map."""

import mmap
from pathlib import Path
from typing import Any

import pyarrow

from datamodules.sequences import LazySequence

CachedRow = dict[str, Any]  # Arrow's scalars, by column
RELEASE_EVERY_READS = 32  # a read of a few bytes may map a huge page of 2 MB


class CachedTable(LazySequence[CachedRow]):
    """The rows of a file that `datasets.Dataset.from_file` opens too. A node's ranks share one copy of its pages."""

    def __init__(self, path: Path) -> None:
        from datasets.table import InMemoryTable  # slow to import, and not every command needs it

        self._path = path
        with path.open("rb") as file:
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._reads = 0
        reader = pyarrow.ipc.open_stream(pyarrow.py_buffer(self._map))
        batches = []
        for batch in reader:  # which reads its header, and copies nothing
            batches.append(batch)
            self._count_read()
        self._table = InMemoryTable(pyarrow.Table.from_batches(batches, reader.schema))
        self._columns = self._table.column_names
        self._length = len(self._table)

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return CachedTable, (self._path,)

    def __len__(self) -> int:
        return self._length

    def item(self, index: int) -> CachedRow:
        self._count_read()
        row = self._table.fast_slice(index, 1)
        return {name: column[0] for name, column in zip(self._columns, row.columns, strict=True)}

    def _count_read(self) -> None:
        """Every few reads, unmap the pages. They stay in the system's cache, but no longer count as this process's.

        Otherwise each rank would seem to grow by the whole file, and a scheduler might end the job.
        """
        self._reads += 1
        if self._reads % RELEASE_EVERY_READS == 0 and hasattr(mmap, "MADV_DONTNEED"):
            self._map.madvise(mmap.MADV_DONTNEED)
