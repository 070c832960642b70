"""Preference pairs: a prompt in any layout for fine-tuning, with a chosen and a rejected reply."""

import re
from dataclasses import dataclass, replace
from os.path import commonprefix
from typing import Any

from datamodules.errors import InputError, columns_setting
from datamodules.rows import Row
from datamodules.text.example import Conversation, Example, Passage
from datamodules.text.formats import (
    CHATS,
    CONTEXTS,
    DOCUMENTS,
    OPTIONS,
    QUESTIONS,
    SYSTEMS,
    build_example,
    contents,
    holds,
    make_conversation,
    may_be_list,
    read_example,
    refuse_lost,
    take_request,
    take_text,
)
from datamodules.text.messages import Message, holds_messages, take_messages

SIDES = ("chosen", "rejected")
_PROMPTS = ("prompt", "conversations", "instruction", "messages", "conversation", *QUESTIONS)
_LIKELY_PROMPTS = (*DOCUMENTS, "post", "history", "title", "topic", "dialogue", "chat", "request")
_ASSISTANT_TURN = re.compile(r"(?:\n|### ?)assistant:", re.IGNORECASE)  # as in HH-RLHF's "\n\nAssistant:"


@dataclass(frozen=True)
class Preference:
    """A prompt with the reply that was chosen, and with the one that was rejected."""

    chosen: Example
    rejected: Example

    @property
    def opening(self) -> str:
        return self.chosen.opening

    @property
    def openings(self) -> list[str]:
        return self.chosen.openings

    @property
    def group(self) -> str | None:
        return self.chosen.group

    @property
    def replies(self) -> tuple[str, str]:
        return self.chosen.completion or "", self.rejected.completion or ""


def read_preference(place: str, row: Any, _only: str | None = None, *, need_prompt: bool = True) -> Preference:
    """Read a pair. Unless `need_prompt` is false, one is refused if it has no prompt and its sides share no start."""
    row = Row.of(place, row)
    if missing := [side for side in SIDES if side not in row]:
        raise InputError(
            f"{place}: {missing[0]}: missing. The row has {', '.join(row) or 'no keys'}. "
            f"Say what they hold, as in {columns_setting(chosen='COLUMN', rejected='COLUMN')}."
        )
    in_messages = {holds_messages(row[side]) or isinstance(row[side], dict) for side in SIDES}
    lead = _find_prompt(row, in_messages=True in in_messages)

    if in_messages == {False} and (lead is None or (row.whole_sides and _sides_hold(row, lead))):
        sides = _split_whole_texts(row, need_prompt)
        if need_prompt and lead is None:
            _refuse_unread_prompt(row, sides[0].prompt)
    else:
        sides = [_read_side(row, lead, side) for side in SIDES]
    if type(sides[0]) is not type(sides[1]):
        raise InputError(f"{place}: one of chosen and rejected is text, and the other is messages.")
    return Preference(*(replace(example, place=f"{place}, {side}") for example, side in zip(sides, SIDES, strict=True)))


def read_contrast(place: str, row: Any, _only: str | None = None, *, chat: bool) -> Preference:
    """Read `positive` and `negative` texts, or a pair, with or without a prompt. `chat` makes a plain one a message."""
    row = Row.of(place, row)
    names = dict(zip(("positive", "negative"), SIDES, strict=True))
    if len(missing := names.keys() - row.keys()) == 1:
        raise InputError(f"{place}: {missing.pop()}: missing.")
    if not missing:
        row.update({side: row.pop(name) for name, side in names.items()})
    row.templated |= chat
    return read_preference(place, row, need_prompt=False)


def read_to_score(place: str, row: Any, _only: str | None = None) -> list[Example]:
    """Return both sides of a pair, or else the row as it would be read for fine-tuning."""
    row = Row.of(place, row)
    if not row.keys() & set(SIDES):
        return [read_example(place, row)]
    pair = read_preference(place, row)
    return [pair.chosen, pair.rejected]


def needs_its_prompt(row: Row) -> bool:
    """Return whether the row is a pair with a prompt that its sides do not repeat."""
    if not row.keys() >= set(SIDES):
        return False
    lead = _find_prompt(row, in_messages=False)
    return lead is not None and not _sides_hold(row, lead)


def lacks_a_prompt(row: Row) -> bool:
    """Return whether the row is a pair without a column for its prompt, so that any long text in it may be that."""
    return row.keys() >= set(SIDES) and _find_prompt(row, in_messages=False) is None


def _find_prompt(row: Row, in_messages: bool) -> str | None:
    names = _PROMPTS if in_messages else ("instruction", *_PROMPTS)
    return row.find(name for name in names if name != "conversation" or may_be_list(row.get(name)))


def _sides_hold(row: Row, lead: str) -> bool:
    """Return whether both texts are whole, and the question beside them only repeats a part of what they share."""
    if lead not in QUESTIONS or not isinstance(row[lead], str):
        return False
    texts = [str(row[side]) for side in SIDES]
    return row[lead].strip() in _shared_prompt(texts)


def _shared_prompt(texts: list[str]) -> str:
    """Return what the texts share, up to the assistant's last turn, or else to the end of a line, or else of a word.

    TRL's `extract_prompt` cuts at the first character that differs, which may be in the middle of the reply.
    """
    shared = commonprefix(texts)  # noqa: RUF071 (no paths)
    if turns := list(_ASSISTANT_TURN.finditer(shared)):
        return shared[: turns[-1].end()]
    return _shared_lines(texts)


def _shared_lines(texts: list[str]) -> str:
    shared = commonprefix(texts)  # noqa: RUF071 (no paths)
    return shared[: shared.rfind("\n") + 1 or shared.rfind(" ") + 1]


def _split_whole_texts(row: Row, need_prompt: bool) -> list[Example]:
    texts = [take_text(row, side) for side in SIDES]
    if "" in texts:
        raise InputError(f"{row.place}: {SIDES[texts.index('')]} is empty. Remove such rows.")
    prompt = _shared_prompt(texts)
    if need_prompt and not prompt.strip():
        raise InputError(
            f"{row.place}: the pair has no prompt, and chosen and rejected share no start. The row has "
            f"{', '.join(row)}. Name the prompt's column, as in {columns_setting(question='COLUMN')}."
        )
    refuse_lost(row, [*SYSTEMS, *CONTEXTS, *OPTIONS], [prompt], beside="chosen and rejected as whole texts")
    group = row.take_group()
    lines = _shared_lines(texts)
    return [Passage(row.place, prompt, text[len(prompt) :], group, shared_lines=lines) for text in texts]


def _refuse_unread_prompt(row: Row, shared: str) -> None:
    """Refuse a pair whose sides may start alike by chance, since another column looks like its prompt."""
    is_transcript = bool(_ASSISTANT_TURN.search(shared))
    for column, cell in row.items():
        if column in row.used or not (column in _LIKELY_PROMPTS or (_is_long_text(cell) and not is_transcript)):
            continue
        copies_a_side = any(holds([str(cell)], row[side]) for side in SIDES) and str(cell).startswith(shared)
        if row.find([column]) and not holds([shared], cell) and not copies_a_side:
            raise InputError(
                f"{row.place}: {column} may be the prompt, but only the start that chosen and rejected share would be "
                f"read. Pass {columns_setting(question=column)}, or {columns_setting(**{column: None})} to leave it "
                "out."
            )


def _is_long_text(cell: Any) -> bool:
    """Return whether a cell is a sentence, and not an id or a name. This also works for scripts without spaces."""
    return isinstance(cell, str) and (len(cell.split()) > 5 or (len(cell) > 15 and not cell.isascii()))


def _read_side(row: Row, lead: str | None, side: str) -> Example:
    if holds_messages(row[side]) or isinstance(row[side], dict):
        turns = take_messages(row, side)
        if lead and not _is_whole(row, lead, turns):
            turns = [*_take_prompt(row, lead), *turns]
    elif lead is None:
        return Passage(row.place, "", take_text(row, side))
    elif lead in CHATS or (lead != "instruction" and holds_messages(row[lead])):
        turns = [*_take_prompt(row, lead), Message(role="assistant", content=take_text(row, side))]
    else:
        return build_example(row, lead, side)
    refuse_lost(row, ["input", "context", "passage", *OPTIONS], contents(turns), beside=side)
    whole = make_conversation(row, turns)
    if whole.completion is None or not whole.asked:
        raise InputError(
            f"{row.place}, {side}: expected a prompt, and then a reply by the assistant. The row has {', '.join(row)}."
        )
    return Conversation(row.place, whole.messages, (len(whole.messages) - 1,), whole.tools, whole.group)


def _is_whole(row: Row, lead: str, turns: list[Message]) -> bool:
    """Return whether a side's messages include their prompt. If so, they must include all of a `prompt` of messages."""
    roles = [turn.role for turn in turns if turn.role != "system"]
    if roles[:1] == ["assistant"] and (lead in ("prompt", "conversations") or "user" not in roles):
        return False
    if lead == "prompt" and holds_messages(row[lead]):
        shared = [text in contents(turns) for text in contents(take_messages(row, lead))]
        if not any(shared):
            return False
        if not all(shared):
            raise InputError(
                f"{row.place}: chosen and rejected repeat only a part of prompt. Remove that part from them, "
                f"or leave prompt out with {columns_setting(prompt=None)}."
            )
    return True


def _take_prompt(row: Row, lead: str) -> list[Message]:
    """Return the turns before the two replies.

    `messages` often ends in a copy of the chosen one, which is no part of them.
    """
    turns = take_request(row, lead)
    if lead not in CHATS or not turns or turns[-1].role != "assistant":
        return turns
    replies = [row[side] if isinstance(row[side], str) else "" for side in SIDES]
    for side in SIDES:
        if holds_messages(row[side]) or isinstance(row[side], dict):
            replies += contents(take_messages(row, side))
    if (turns[-1].content or "").strip() not in {reply.strip() for reply in replies if reply}:
        raise InputError(
            f"{row.place}: {lead} ends in a reply that is neither chosen nor rejected. End it before that."
        )
    return turns[:-1]
