"""Finding the rows that were misread when runs had format version 1, so that such a run is not resumed on others."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from datamodules.cells import WrittenNumber
from datamodules.labels import GROUP_COLUMNS
from datamodules.rows import Row, fold_keys, is_blank
from datamodules.text.example import Conversation, Passage
from datamodules.text.formats import ANSWERS, CHATS, REPLIES
from datamodules.text.messages import CONTENT_KEYS, Message, from_json, holds_messages, is_thought
from datamodules.text.pairs import SIDES, Preference
from datamodules.text.purposes import VERDICTS, Skipped

_NO_EFFECT = {*GROUP_COLUMNS, *VERDICTS, "label"}  # on a row that is kept, under version 1 of the split


def find_misread_row(rows: Sequence[Row], results: Sequence[Any], *, learning: bool) -> str | None:
    """Say which row gave another example in version 1, and why. Replies count only if they are for `learning`."""
    for row, result in zip(rows, results, strict=True):
        if isinstance(result, Skipped):
            return f"{row.place} was trained on, though it is a row {result.reason}"
        example = result.chosen if isinstance(result, Preference) else result
        # A reward model reads each side whole, wherever its prompt ends.
        if isinstance(result, Passage) and result.shared_lines and result.shared_lines != result.prompt:
            return f"{row.place} had its prompt cut in the wrong place"
        if isinstance(example, Conversation):
            if dropped := sorted(row.used - _columns_read(row, learning)):
                return f"{row.place} lost its {dropped[0]}"
            for message in _messages(row):
                if part := _misread_part(message, learning):
                    return f"{row.place} lost the {part} of a message"
        if learning and (reply := _reply_behind_a_blank(row)):
            return f"{row.place} lost its {reply}"
        if column := _respelled_column(row, learning):
            return f"{row.place} had the number in its {column} spelled otherwise"
    return None


def _columns_read(row: Row, learning: bool) -> set[str]:
    """Return the columns that version 1 read from a row that is a conversation, and those that make no difference."""
    read = {*_NO_EFFECT, *SIDES}
    is_pair = "chosen" in row.used
    if not (learning and row.used & set(CHATS)):
        read |= {*REPLIES, *ANSWERS}
    if "instruction" in row.used:
        return read | {"instruction", "system", "tools", "history", row.find(["input"]) or "context"}
    in_text = not is_pair or (isinstance(row["chosen"], str) and not holds_messages(row["chosen"]))
    if "prompt" in row.used and not holds_messages(row["prompt"]) and in_text:
        return read | {"prompt"}
    return read | {"prompt", "conversations", "system", "tools"} | (set() if is_pair else {"messages"})


def _reply_behind_a_blank(row: Row) -> str | None:
    """Return the column that gives the reply, if version 1 took a blank one for it."""
    if "chosen" in row.used:
        return "chosen" if row.keys() & {"output", "completion"} else None
    names = ("output", "response") if "instruction" in row.used else REPLIES
    first = next((name for name in names if name in row), None)
    if first is None or not is_blank(row[first]):
        return None
    return row.find(name for name in (*REPLIES, *ANSWERS) if name in row.used)


def _respelled_column(row: Row, learning: bool) -> str | None:
    """Return a column whose text is a number such as 1.10, which version 1 spelled as 1.1."""
    no_text = {*_NO_EFFECT, "tools", "functions", *(() if learning else (*REPLIES, *ANSWERS))}
    for column in sorted(row.used - no_text):
        cell = row.get(column)
        texts = [text for turn in from_json(cell) for text in turn] if column == "history" else [cell]
        if any(isinstance(text, WrittenNumber) for text in texts):
            return column
    return None


def _messages(row: Row) -> Iterator[dict[str, Any]]:
    """Return the row's messages that were read, as its file has them."""
    for column in sorted(row.used & {*CHATS, *SIDES, "prompt", "completion"}):
        cell = row.get(column)
        if holds_messages(cell) or column in CHATS:
            with suppress(ValueError):  # plain text that only starts like JSON
                cell = from_json(cell)
        yield from (fold_keys(item) for item in (cell if isinstance(cell, list) else [cell]) if isinstance(item, dict))


def _misread_part(message: dict[str, Any], learning: bool) -> str | None:
    """Return what version 1 lost of a message, or read otherwise."""
    if message.get("function_call"):
        return "function_call"
    content = message.get("content", message.get("value"))
    has_thoughts = isinstance(content, list) and any(map(is_thought, content))
    if has_thoughts or (message.get("reasoning") and not message.get("reasoning_content")):
        return "reasoning"
    if is_blank(content) and (filled := [key for key in CONTENT_KEYS if not is_blank(message.get(key))]):
        return filled[0]
    if isinstance(content, WrittenNumber):
        return "spelling of the number"
    if learning and (flags := [key for key in ("train", "training") if key in message]):
        turn = Message.model_validate(message)
        if turn.role == "assistant" and turn.weight and not turn.train:
            return f"{flags[0]} flag"
    return None
