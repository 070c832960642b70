"""The entry that holds a location's examples and their fingerprints. No tokenizer has a part in it."""

import json
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow

from datamodules.progress import OnBatch
from datamodules.row_keys import TEXT_FIELDS, TURN_FIELDS, RowKeys, RowText
from datamodules.sequences import Mapped, in_chunks
from datamodules.text.cache.entries import cached_entry
from datamodules.text.cache.table import CachedRow, CachedTable
from datamodules.text.cache.workers import CHUNK_ROWS, map_chunks
from datamodules.text.example import Conversation, Passage
from datamodules.text.pairs import Preference
from datamodules.text.reading import Account, ExampleFile, RowReader

TextsOf = Callable[[Any], list[RowText]]
_EXAMPLES = "examples.arrow"
_TEXT_KEYS = "text_keys.bin"
_TURN_KEYS = "turn_keys.bin"
_ACCOUNT = "account.json"
_SCHEMA = pyarrow.schema({"json": pyarrow.large_string()})


@dataclass(frozen=True)
class Corpus:
    """The examples of one location or generated split, their fingerprints, and a digest that tells them from others."""

    examples: Sequence[Any]
    keys: RowKeys
    digest: str

    @classmethod
    def in_memory(cls, examples: Sequence[Any], texts_of: TextsOf, digest: str) -> "Corpus":
        return cls(examples, RowKeys.of(map(texts_of, examples)), digest)


def read_once(key: str, file: ExampleFile, texts_of: TextsOf, on_progress: OnBatch) -> Corpus:
    """Return a location's examples from the cache, and first put them there if they are not.

    Either way, its unused columns and the rows that are left out are reported.
    """
    entry = cached_entry(key, partial(_write, file, texts_of, on_progress))
    file.report(Account(**json.loads((entry / _ACCOUNT).read_bytes())))
    keys = RowKeys(np.fromfile(entry / _TEXT_KEYS, TEXT_FIELDS), np.fromfile(entry / _TURN_KEYS, TURN_FIELDS))
    return Corpus(Mapped(_from_row, CachedTable(entry / _EXAMPLES)), keys, key)


def _write(file: ExampleFile, texts_of: TextsOf, on_progress: OnBatch, folder: Path) -> None:
    reader, row_count = file.survey()
    account = Account(renamed=reader.renaming.sources)
    chunks = in_chunks(file.location.rows(reader.choose_columns), CHUNK_ROWS)
    results = map_chunks(partial(_read_chunk, reader, texts_of), chunks, row_count, on_progress)
    with ExitStack() as opened:
        example_writer = opened.enter_context(pyarrow.ipc.new_stream(folder / _EXAMPLES, _SCHEMA))
        text_keys = opened.enter_context((folder / _TEXT_KEYS).open("wb"))
        turn_keys = opened.enter_context((folder / _TURN_KEYS).open("wb"))
        for examples, keys, chunk_account in results:
            example_writer.write_batch(examples)
            text_keys.write(keys.texts.tobytes())
            turn_keys.write(keys.turns.tobytes())
            account.add(chunk_account)
    file.require_unchanged()
    (folder / _ACCOUNT).write_text(json.dumps(vars(account)))


def _read_chunk(
    reader: RowReader, texts_of: TextsOf, placed_rows: list[tuple[str, Any]]
) -> tuple[pyarrow.RecordBatch, RowKeys, Account]:
    examples, account = reader.read_rows(placed_rows)
    as_json = [json.dumps(example, default=_to_fields) for example in examples]
    return pyarrow.record_batch([as_json], schema=_SCHEMA), RowKeys.of(map(texts_of, examples)), account


def _to_fields(value: Any) -> Any:
    """Return an example's fields. Anything else that JSON lacks, such as a date in a tool from Parquet, is text."""
    return vars(value) if isinstance(value, Conversation | Passage | Preference) else str(value)


def _from_row(row: CachedRow) -> Any:
    return _from_fields(json.loads(row["json"].as_py()))


def _from_fields(fields: dict[str, Any]) -> Any:
    if "chosen" in fields:
        return Preference(_from_fields(fields["chosen"]), _from_fields(fields["rejected"]))
    if "messages" in fields:
        return Conversation(replies=tuple(fields.pop("replies")), **fields)
    return Passage(**fields)
