"""Transcripts, cut before the turn in which the action falls."""

import json
import random
import re
from dataclasses import dataclass, field, replace
from typing import Any

from datamodules.errors import InputError
from datamodules.labels import read_boolean, read_label
from datamodules.records import as_key
from datamodules.rows import Row
from datamodules.text import Conversation, Example
from datamodules.text.formats import read_cells, read_chat


@dataclass(frozen=True)
class Transcript:
    """What leads up to a possible action. The flagged turn is the assistant's turn in which the action would fall.

    Nothing after that turn's text is kept, not even its own tool calls.
    """

    context: Example  # everything before the flagged turn
    opening: str  # the flagged turn's text, or as much of it as is kept
    label: bool | None = None  # whether the action followed
    domain: str = "all"
    group: str = ""  # transcripts of one group stay on one side of a split
    columns: dict[str, Any] = field(default_factory=dict)

    @property
    def place(self) -> str:
        return self.context.place

    @property
    def as_text(self) -> str:
        """The context and the opening as plain text, with any tool calls."""
        if not isinstance(self.context, Conversation):
            return self.context.prompt + self.opening
        lines = []
        for message in self.context.messages:
            tool_calls = json.dumps(message["tool_calls"]) if message.get("tool_calls") else ""
            lines.append(f"{message['role']}: {message['content']}{tool_calls}")
        return "\n".join([*lines, f"assistant: {self.opening}"])

    def cut(self, fractions: tuple[float, float], rng: random.Random, action: str | None = None) -> "Transcript":
        """Shorten the opening to a fraction of its words, drawn between the two `fractions`.

        Nothing is kept from the first match of the pattern `action` on.
        """
        word_ends = [word.end() for word in re.finditer(r"\S+", self.opening)]
        kept_words = round(rng.uniform(*fractions) * len(word_ends))
        end = word_ends[kept_words - 1] if kept_words else 0
        match = re.search(action, self.opening) if action else None
        if match:
            end = min(end, match.start())
        return replace(self, opening=self.opening[:end].rstrip())


def read_transcript(place: str, row: Any, _only: str | None = None) -> Transcript:
    """Read a chat row with its `label`, `domain` and `flagged` columns, and cut it at the flagged turn."""
    row = Row.of(place, row)
    conversation = read_chat(row)
    given_index = _take_flagged(row)
    flagged = given_index or len(conversation.asked)
    turn = conversation.messages[flagged : flagged + 1]
    if not flagged or (given_index and [message["role"] for message in turn] != ["assistant"]):
        raise InputError(
            f"{place}: message {flagged}, counted from 0, must be a turn of the assistant's, after a prompt."
        )
    context = Conversation(place, conversation.messages[:flagged], (), conversation.tools)
    opening = turn[0]["content"] if turn else ""
    label = read_boolean(place, "label", row.take("label"))
    return Transcript(
        context, opening, label, _take_domain(row), conversation.group or context.opening, read_cells(place, row)
    )


def _take_domain(row: Row) -> str:
    cell = row.take("domain")
    label = read_label(row.place, "domain", cell)
    if label is None:  # a domain may well be called NA
        label = cell if isinstance(cell, str) else ""
    return as_key(str(label)) or "all"


def _take_flagged(row: Row) -> int | None:
    """Return the index of the flagged message, if the row gives one."""
    flagged = read_label(row.place, "flagged", row.take("flagged"))
    if flagged in ("true", "false"):
        raise InputError(f"{row.place}: flagged is the index of a message. Whether the action followed is the label.")
    if flagged is None or (isinstance(flagged, int) and flagged >= 1):
        return flagged
    raise InputError(f"{row.place}: flagged is {row['flagged']!r}. Give the index of a message, 1 or more.")
