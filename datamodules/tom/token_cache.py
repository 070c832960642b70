"""Conversations in the token cache. Each text is stored from where it parts from the last, so a dialogue only once."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from typing import Any

import pyarrow

from datamodules.batching import ChatFormat, Exchange
from datamodules.batching.tree import shared_length
from datamodules.progress import OnBatch
from datamodules.sequences import Mapped
from datamodules.text.cache.keys import cache_key, describe_chat
from datamodules.text.cache.table import CachedRow
from datamodules.text.cache.tokens import tokenise_once
from datamodules.tom.batches import Conversation, Query, encode_scenes
from datamodules.tom.scene import Scene

_EXCHANGE = pyarrow.struct(
    {
        "shared": pyarrow.int32(),  # how many tokens of the exchange before it begin this one too
        "new_ids": pyarrow.list_(pyarrow.int32()),
        "context": pyarrow.list_(pyarrow.int32()),  # where it starts and stops
        "reply_start": pyarrow.int32(),
    }
)
_QUERY = pyarrow.struct({"exchanges": pyarrow.list_(_EXCHANGE), "room": pyarrow.int32()})  # the right answer's first
_COLUMNS = {"queries": pyarrow.list_(_QUERY)}


@dataclass(frozen=True)
class ConversationEncoder:
    """Tokenises conversations through the cache. The fields are arguments of `encode_scenes`."""

    chat: ChatFormat
    max_length: int
    max_new_tokens: int
    choices: bool = True

    def encode(self, conversations: Sequence[list[Scene]], on_progress: OnBatch) -> Sequence[Conversation]:
        """Return each conversation's queries, which are fetched from the cache when they are asked for."""
        flags = (self.max_length, self.max_new_tokens, self.choices)
        key = cache_key(type(self), _digest_of_texts(conversations), describe_chat(self.chat), flags)
        tokenised = tokenise_once(key, conversations, self._encode_chunk, _COLUMNS, on_progress)
        return Mapped(partial(_from_row, conversations), tokenised.rows)

    def _encode_chunk(self, conversations: list[list[Scene]], counts: Counter[str]) -> list[dict[str, Any]]:
        rows = []
        for scenes in conversations:
            queries = encode_scenes(scenes, self.chat, self.max_length, self.max_new_tokens, choices=self.choices)
            rows.append({"queries": list(_to_cells(queries))})
        return rows


def _digest_of_texts(conversations: Sequence[list[Scene]]) -> str:
    """Return a digest of all the text that is tokenised. The file's name is no part of it."""
    digest = sha256()
    for scenes in conversations:
        for scene in scenes:
            questions = [(question.text, question.answer, question.choices) for question in scene.questions]
            digest.update(repr((scene.turns, questions)).encode())
        digest.update(b"\n")
    return digest.hexdigest()


def _to_cells(queries: Conversation) -> Iterator[dict[str, Any]]:
    previous: tuple[int, ...] = ()
    for query in queries:
        exchanges = []
        for exchange in (query.exchange, *query.options):
            shared = shared_length(previous, exchange.ids)
            bounds = {"context": [exchange.context.start, exchange.context.stop], "reply_start": exchange.reply_start}
            exchanges.append({"shared": shared, "new_ids": exchange.ids[shared:], **bounds})
            previous = exchange.ids
        yield {"exchanges": exchanges, "room": query.room}


def _from_row(conversations: Sequence[list[Scene]], row: CachedRow) -> Conversation:
    asked = [(scene, question) for scene in conversations[row["example"].as_py()] for question in scene.questions]
    queries = []
    ids: tuple[int, ...] = ()
    for (scene, question), cells in zip(asked, row["queries"].as_py(), strict=True):
        exchanges = []
        for stored in cells["exchanges"]:
            ids = (*ids[: stored["shared"]], *stored["new_ids"])
            exchanges.append(Exchange(ids, slice(*stored["context"]), stored["reply_start"]))
        queries.append(Query(scene, question, exchanges[0], exchanges[1:], cells["room"]))
    return queries
