"""The entry that holds a split's tokens."""

import json
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow
from lightning.pytorch.utilities import rank_zero_warn

from datamodules.progress import OnBatch
from datamodules.sequences import Mapped
from datamodules.text.cache.entries import cached_entry
from datamodules.text.cache.table import CachedRow, CachedTable
from datamodules.text.cache.workers import CHUNK_ROWS, map_chunks

# Returns each example's cells by column, or None for one that is left out, and adds to the counts.
Encode = Callable[[list[Any], Counter[str]], Sequence[dict[str, Any] | None]]
_TOKENS = "tokens.arrow"
_SUMMARY = "summary.json"


@dataclass(frozen=True)
class TokenisedRows:
    """The rows that were kept, in the order of their examples, and what was counted of all."""

    rows: Sequence[CachedRow]
    counts: Counter[str]

    @property
    def example_indices(self) -> Sequence[int]:
        """For each row, the place of its example."""
        return Mapped(_example_index, self.rows)


def tokenise_once(
    key: str, examples: Sequence[Any], encode: Encode, columns: dict[str, pyarrow.DataType], on_progress: OnBatch
) -> TokenisedRows:
    """Return the tokenised examples from the cache, and first put them there if they are not.

    Args:
        key: Must cover the examples, and all that `encode` depends on.
        examples: What to tokenise.
        encode: Tokenises some of them. It may run in another process, so whatever else it changes is lost.
        columns: The types of the cells that it returns.
        on_progress: Is told how many examples are done.
    """
    schema = pyarrow.schema({"example": pyarrow.int64(), **columns})

    def write(folder: Path) -> None:
        counts: Counter[str] = Counter()
        messages: dict[str, None] = {}
        encode_chunk = partial(_encode_chunk, examples, encode, schema)
        starts = range(0, len(examples), CHUNK_ROWS)
        with pyarrow.ipc.new_stream(folder / _TOKENS, schema) as writer:
            for rows, chunk_counts, chunk_messages in map_chunks(encode_chunk, starts, len(examples), on_progress):
                writer.write_batch(rows)
                counts.update(chunk_counts)
                messages |= dict.fromkeys(chunk_messages)
        (folder / _SUMMARY).write_text(json.dumps({"counts": counts, "warnings": list(messages)}))

    entry = cached_entry(key, write)
    summary = json.loads((entry / _SUMMARY).read_bytes())
    for message in summary["warnings"]:  # every run that uses these tokens is told, and not only the first
        rank_zero_warn(message)
    return TokenisedRows(CachedTable(entry / _TOKENS), Counter(summary["counts"]))


def _encode_chunk(
    examples: Sequence[Any], encode: Encode, schema: pyarrow.Schema, start: int
) -> tuple[pyarrow.RecordBatch, Counter[str], list[str]]:
    counts: Counter[str] = Counter()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        encoded = encode(list(examples[start : start + CHUNK_ROWS]), counts)
    rows = [{"example": index, **cells} for index, cells in enumerate(encoded, start) if cells is not None]
    return pyarrow.RecordBatch.from_pylist(rows, schema), counts, [str(warning.message) for warning in caught]


def _example_index(row: CachedRow) -> int:
    return int(row["example"].as_py())
