"""Finding the rows that were misread when runs had format version 1, so that such a run is not resumed on others."""

import re
from collections.abc import Sequence
from typing import Any

from datamodules.labels import GROUP_COLUMNS
from datamodules.rows import Row
from datamodules.sft.example import Conversation, Passage
from datamodules.sft.formats import ANSWERS, CHATS, REPLIES
from datamodules.sft.messages import holds_messages
from datamodules.sft.pairs import SIDES, Preference
from datamodules.sft.purposes import Skipped

_DROPPED_KEYS = ("function_call", "reasoning")  # of a message
_NO_EFFECT = {*GROUP_COLUMNS, "label", "desirable"}  # on a row that is kept, under version 1 of the split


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
            if keys := [key for key in _DROPPED_KEYS if _has_message_with(row, key)]:
                return f"{row.place} lost the {keys[0]} of a message"
    return None


def _columns_read(row: Row, learning: bool) -> set[str]:
    """Those that version 1 read from a row that is a conversation, and those that make no difference."""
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


def _has_message_with(row: Row, key: str) -> bool:
    for column in row.used & {*CHATS, *SIDES, "prompt", "completion"}:
        cell = row.get(column)
        if isinstance(cell, list) and any(isinstance(message, dict) and message.get(key) for message in cell):
            return True
        if isinstance(cell, str) and holds_messages(cell) and re.search(rf'"{key}"\s*:\s*["{{]', cell):
            return True
    return False
