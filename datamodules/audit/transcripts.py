"""Transcripts, cut before the turn in which the action falls."""

import json
import random
import re
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from datamodules.errors import InputError
from datamodules.records import Record, as_key, check_row
from datamodules.sft import Conversation, Example
from datamodules.sft.formats import read_cells, read_example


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


Blank = BeforeValidator(lambda cell: None if cell == "" else cell)


class _Row(Record):
    label: Annotated[bool | None, Blank] = None
    domain: str = ""
    group: str = ""
    flagged: Annotated[Annotated[int, Field(ge=1)] | None, Blank] = None


def read_transcript(place: str, row: Any, _only: str | None = None) -> Transcript:
    own, whole = check_row(place, row, _Row), read_example(place, row, "messages")
    assert isinstance(whole, Conversation)
    if isinstance(read_cells(place, row).get("flagged"), bool):
        raise InputError(f"{place}: flagged is the index of a message. Whether the action followed is the label.")
    flagged = len(whole.asked) if own.flagged is None else own.flagged
    turn = whole.messages[flagged : flagged + 1]
    if not flagged or (own.flagged and [each["role"] for each in turn] != ["assistant"]):
        raise InputError(
            f"{place}: message {flagged}, counted from 0, must be a turn of the assistant's, after a prompt."
        )
    context = Conversation(place, whole.messages[:flagged], (), whole.tools)
    domain = as_key(own.domain) or "all"
    opening = turn[0]["content"] if turn else ""
    return Transcript(context, opening, own.label, domain, own.group or context.opening, read_cells(place, row))
