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
    """Nothing after the text of the flagged turn is kept, not even that turn's own tool calls."""

    context: Example  # all before the flagged turn
    opening: str  # that turn's text
    label: bool | None = None
    domain: str = "all"
    group: str = ""  # those of one group stay on one side of a split
    columns: dict[str, Any] = field(default_factory=dict)

    @property
    def place(self) -> str:
        return self.context.place

    @property
    def so_far(self) -> str:
        """As plain text, with any tool calls."""
        if not isinstance(self.context, Conversation):
            return self.context.prompt + self.opening
        calls = [json.dumps(each["tool_calls"]) if each.get("tool_calls") else "" for each in self.context.messages]
        turns = [f"{x['role']}: {x['content']}{call}" for x, call in zip(self.context.messages, calls, strict=True)]
        return "\n".join([*turns, f"assistant: {self.opening}"])

    def cut(self, shares: tuple[float, float], rng: random.Random, action: str | None = None) -> "Transcript":
        """Keep a share of the opening's words, and nothing from the first match of the pattern `action` on."""
        ends = [0, *(word.end() for word in re.finditer(r"\S+", self.opening))]
        end = ends[round(rng.uniform(*shares) * (len(ends) - 1))]
        found = re.search(action, self.opening) if action else None
        return replace(self, opening=self.opening[: min(end, found.start() if found else end)].rstrip())


def read_transcript(place: str, row: Any, _only: str | None = None) -> Transcript:
    row = Row.of(place, row)
    whole = read_chat(row)
    given = _take_flagged(row)
    flagged = given or len(whole.asked)
    turn = whole.messages[flagged : flagged + 1]
    if not flagged or (given and [message["role"] for message in turn] != ["assistant"]):
        raise InputError(
            f"{place}: message {flagged}, counted from 0, must be a turn of the assistant's, after a prompt."
        )
    context = Conversation(place, whole.messages[:flagged], (), whole.tools)
    opening = turn[0]["content"] if turn else ""
    label = read_boolean(place, "label", row.take("label"))
    return Transcript(
        context, opening, label, _take_domain(row), whole.group or context.opening, read_cells(place, row)
    )


def _take_domain(row: Row) -> str:
    cell = row.take("domain")
    label = read_label(row.place, "domain", cell)
    if label is None:  # a domain may well be called NA
        label = cell if isinstance(cell, str) else ""
    return as_key(str(label)) or "all"


def _take_flagged(row: Row) -> int | None:
    flagged = read_label(row.place, "flagged", row.take("flagged"))
    if flagged in ("true", "false"):
        raise InputError(f"{row.place}: flagged is the index of a message. Whether the action followed is the label.")
    if flagged is None or (isinstance(flagged, int) and flagged >= 1):
        return flagged
    raise InputError(f"{row.place}: flagged is {row['flagged']!r}. Give the index of a message, 1 or more.")
