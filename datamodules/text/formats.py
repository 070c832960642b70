"""The layouts of rows for fine-tuning: TRL's, Alpaca's, ShareGPT's, and questions with answers.

A row's *lead* is the column that holds its conversation, its request or its text. It decides how the others are read.
"""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Annotated, Any

from pydantic import BeforeValidator, TypeAdapter

from datamodules.cells import plain_numbers
from datamodules.errors import InputError, columns_setting
from datamodules.records import check_cell
from datamodules.rows import Row, is_blank
from datamodules.text.example import Conversation, Example, Passage
from datamodules.text.messages import VERBATIM, Message, from_json, holds_messages, take_messages, take_tools

CHATS = ("messages", "conversations", "conversation")
QUESTIONS = ("question", "query", "problem", "input", "inputs", "context")
# Data sets often carry a `prompt` or a `text` beside a richer form, so the order matters.
LEADS = ("messages", "conversations", "instruction", "prompt", "text", "conversation", *QUESTIONS)
SYSTEMS = ("system", "system_prompt", "system_message", "system prompt", "system message")
CONTEXTS = ("input", "context", "passage", "question")  # each follows the request, after a blank line
REPLIES = ("completion", "response", "output")
ANSWERS = ("answer", "solution", "target", "targets", "summary")  # replies too, unless the row has one of REPLIES
OPTIONS = ("choices", "options")
DOCUMENTS = ("text", "document", "article")  # what a request is about, or else a rendering of the whole example

# The leads of each format that the `source` setting can insist on.
FORMATS: dict[str, tuple[str, ...]] = {
    "messages": CHATS,
    "sharegpt": CHATS,
    "alpaca": ("instruction",),
    "prompt_completion": ("prompt",),
    "text": ("text",),
}

_TEXT: TypeAdapter[str] = TypeAdapter(str, config=VERBATIM)
_HISTORY: TypeAdapter[list[tuple[str, str]]] = TypeAdapter(
    Annotated[list[tuple[str, str]], BeforeValidator(from_json)], config=VERBATIM
)
_MESSAGES_IN_ANY_ORDER = re.compile(r"""\s*\[\s*(\]\s*$|\{.*['"]role['"]\s*:)""", re.DOTALL)


def read_cells(place: str, row: Any) -> dict[str, Any]:
    """Return a copy of a row's values under keys in lower case, without nulls."""
    return {name: plain_numbers(cell) for name, cell in Row.of(place, row).items()}


def read_example(place: str, row: Any, only: str | None = None, *, need_reply: bool = True) -> Example:
    """Read a row in the format named `only`, or else in the first that its keys suggest.

    Args:
        place: Where the row stands, for messages.
        row: Its cells.
        only: A key of `FORMATS`.
        need_reply: False if only the prompt matters, so that a doubtful reply is left unread and not refused.
    """
    row = Row.of(place, row)
    lead = _find_lead(row, FORMATS[only] if only else LEADS)
    if lead != "text":
        return build_example(row, lead, _find_reply(row, lead, need_reply))
    text = take_text(row, "text")
    if not only:
        parts = [*SYSTEMS, *QUESTIONS, *CONTEXTS, *OPTIONS, *REPLIES, *ANSWERS]
        refuse_lost(row, parts, [text], beside="text")
    return Passage(place, "", text, row.take_group())


def read_chat(row: Row) -> Conversation:
    """Read a row's messages, its system message and its tools, but no reply from another column."""
    return make_conversation(row, take_messages(row, _find_lead(row, CHATS)))


def build_example(row: Row, lead: str, reply: str | None) -> Example:
    """Make an example of the prompt under `lead`, the columns that add to it, and the reply under `reply`."""
    if _is_chat(row, lead):
        turns = take_messages(row, lead)
        refuse_lost(row, ["input", "context", "passage", *OPTIONS], contents(turns), beside=lead)
        if lead == "prompt":
            return make_conversation(row, [*turns, *_reply_turns(row, reply)], first_reply=len(turns))
        return _chat_with_reply(row, lead, turns, reply)
    replies_in_turns = reply is not None and isinstance(row[reply], list)
    if lead == "prompt" and not (row.templated or adds_to_prompt(row) or replies_in_turns):
        _refuse_lost_material(row, lead, [take_text(row, lead)])
        completion = take_text(row, reply) if reply else None
        return Passage(row.place, take_text(row, lead), completion, row.take_group())
    turns = take_request(row, lead)
    if reply and replies_in_turns:
        turns += take_messages(row, reply)
    elif reply:
        turns.append(Message(role="assistant", content=take_text(row, reply)))
    return make_conversation(row, turns)


def adds_to_prompt(row: Row) -> bool:
    """Return whether a plain `prompt` has a system message, a context, earlier turns or tools that it does not itself
    hold.
    """
    if row.find(["instruction"]) or not row.find(["prompt"]) or holds_messages(row["prompt"]):
        return False
    if any(row.get(column) != "[]" and row.find([column]) for column in ("history", "tools", "functions")):
        return True
    return bool(_lost(row, [*SYSTEMS, *CONTEXTS], [str(row["prompt"])]))


def take_request(row: Row, lead: str) -> list[Message]:
    """Return the turns up to the reply: the messages under `lead`, or else any history and then the user's request."""
    if _is_chat(row, lead):
        return take_messages(row, lead)
    parts = [take_text(row, lead)]
    for column in CONTEXTS:
        if column == lead or not row.find([column]):
            continue
        is_alpacas_input = lead == "instruction" and len(parts) == 1 and column in ("input", "context")
        if is_alpacas_input or not _repeats(parts, row[column]):
            parts.append(take_text(row, column))
    _refuse_lost_material(row, lead, parts)
    turns = []
    for request, reply in check_cell(row, "history", _HISTORY) if row.find(["history"]) else []:
        turns += [Message(role="user", content=request), Message(role="assistant", content=reply)]
    return [*turns, Message(role="user", content="\n\n".join(parts))]


def make_conversation(row: Row, turns: Sequence[Message], first_reply: int = 0) -> Conversation:
    """Add the row's system message and tools. The assistant's turns from index `first_reply` on are to be learned."""
    if not turns:
        raise InputError(f"{row.place}: there are no messages.")
    for number, turn in enumerate(turns, 1):
        if turn.content is None and not turn.tool_calls:
            raise InputError(f"{row.place}: message {number} has no content.")
    if (system := row.find(SYSTEMS)) and turns[0].role != "system":
        turns = [Message(role="system", content=take_text(row, system)), *turns]
        first_reply += 1
    refuse_lost(row, SYSTEMS, contents(turns), beside="another system message")
    replies = [index for index, turn in enumerate(turns) if index >= first_reply and turn.is_learned]
    messages = [turn.for_template() for turn in turns]
    return Conversation(row.place, messages, tuple(replies), take_tools(row), row.take_group())


def take_text(row: Row, column: str) -> str:
    """Return a cell as text. A reply of true or false, as in BoolQ, is that word."""
    if column in (*REPLIES, *ANSWERS) and isinstance(row[column], bool):
        return str(row.take(column)).lower()
    return check_cell(row, column, _TEXT)


def contents(turns: Iterable[Message]) -> list[str]:
    return [turn.content or "" for turn in turns]


def refuse_lost(row: Row, columns: Iterable[str], texts: Sequence[str], beside: str) -> None:
    """Refuse a row in which one of `columns` is unread, unless the texts that were read hold it already."""
    if lost := _lost(row, [column for column in columns if column not in row.used], texts):
        raise InputError(
            f"{row.place}: {lost[0]} would be lost beside {beside}. Say what the columns hold, as in "
            f"{columns_setting(instruction='COLUMN', output='COLUMN')}, or leave it out with "
            f"{columns_setting(**{lost[0]: None})}."
        )


def _refuse_lost_material(row: Row, lead: str, request: Sequence[str]) -> None:
    """Refuse options or a document that the request lacks. A text that holds request and reply only renders them."""
    refuse_lost(row, OPTIONS, request, beside=lead)
    reply = row.find([*REPLIES, *ANSWERS, "chosen"])
    example = [row[lead], row[reply]] if reply else [row[lead]]
    for column in _lost(row, DOCUMENTS, request):
        if not holds([str(row[column])], example):
            raise InputError(
                f"{row.place}: {column} would be lost beside {lead}. Add it to the request with "
                f"{columns_setting(passage=column)}, or leave it out with {columns_setting(**{column: None})}."
            )


def _lost(row: Row, columns: Iterable[str], texts: Sequence[str]) -> list[str]:
    return [column for column in columns if not is_blank(row.get(column)) and not holds(texts, row[column])]


def holds(texts: Sequence[str], cell: Any) -> bool:
    """Return whether the texts hold the cell's text, or that of each of its items, however it is spaced."""
    if isinstance(cell, str) and cell.startswith('["'):
        with suppress(ValueError):
            return any(cell in text for text in texts) or holds(texts, from_json(cell))
    if isinstance(cell, list):
        return all(holds(texts, item) for item in cell)
    if isinstance(cell, dict):
        return holds(texts, cell.get("content", cell.get("value", cell.get("text", list(cell.values())))))
    if isinstance(cell, float) and cell != cell:  # NaN, which "finance" would hold
        return False
    return " ".join(str(cell).split()) in " ".join(" ".join(texts).split())


def _repeats(parts: Sequence[str], cell: Any) -> bool:
    """Return whether a request holds the cell already. A word or two may occur in it by chance."""
    return isinstance(cell, str) and (cell in parts or (len(cell.split()) > 2 and holds(parts, cell)))


def _is_chat(row: Row, lead: str) -> bool:
    return lead in CHATS or (lead != "instruction" and holds_messages(row[lead]))


def _find_lead(row: Row, leads: Sequence[str]) -> str:
    if lead := row.find(name for name in leads if name != "conversation" or may_be_list(row.get(name))):
        return lead
    if empty := [name for name in leads if name in row and is_blank(row[name])]:
        raise InputError(f"{row.place}: {empty[0]} is empty. Remove such rows.")
    expected = "messages, conversations, instruction, prompt, text or question" if leads == LEADS else leads[0]
    mapping = dict.fromkeys(("question", "answer") if leads == LEADS else leads[:1], "COLUMN")
    raise InputError(
        f"{row.place}: expected a value for {expected}. The row has {', '.join(row) or 'no keys'}. "
        f"Say what they hold, as in {columns_setting(**mapping)}."
    )


def may_be_list(cell: Any) -> bool:
    """Return whether a cell may be a list, which tells a `conversation` of messages from one that is an id."""
    return isinstance(cell, list) or (isinstance(cell, str) and cell.lstrip().startswith("["))


def _find_reply(row: Row, lead: str, need_reply: bool) -> str | None:
    replies = REPLIES[::-1] if lead == "instruction" else REPLIES
    names = replies if row.find(replies) else (*replies, *ANSWERS)
    present = [name for name in names if name in row]
    if not need_reply:
        present = [name for name in present if name == "completion" or isinstance(row[name], str)]
    filled = [name for name in present if not is_blank(row[name])]
    if not filled:
        return present[0] if present and lead not in CHATS else None
    if filled[0] in replies or all(row[name] == row[filled[0]] for name in filled):
        return filled[0]
    if need_reply and lead not in CHATS:
        raise InputError(
            f"{row.place}: either {filled[0]} or {filled[1]} could be the reply. "
            f"Name it, as in {columns_setting(completion=filled[1])}."
        )
    return None


def _reply_turns(row: Row, reply: str | None) -> list[Message]:
    """Return the turns that answer a prompt of messages. Plain text is one turn of the assistant's."""
    if reply is None or is_blank(row[reply]):
        return []
    cell = row[reply]
    if isinstance(cell, dict) or holds_messages(cell) or _MESSAGES_IN_ANY_ORDER.match(str(cell)):
        return take_messages(row, reply)
    return [Message(role="assistant", content=take_text(row, reply))]


def _chat_with_reply(row: Row, lead: str, turns: list[Message], reply: str | None) -> Conversation:
    """Build a conversation from messages and a reply in a column of its own.

    That reply is read if the messages wait for one. Otherwise an `answer` is a note on them.
    """
    last_role = turns[-1].role if turns else None
    if reply and (last_role == "user" or (last_role != "assistant" and reply not in ANSWERS)):
        return make_conversation(row, [*turns, *_reply_turns(row, reply)], first_reply=len(turns))
    refuse_lost(row, REPLIES, contents(turns), beside=f"the reply that ends {lead}")
    return make_conversation(row, turns)
