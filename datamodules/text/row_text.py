"""The text by which an example is recognised in another file or run."""

import json
from typing import Any

from datamodules.row_keys import RowText
from datamodules.text.example import Example, Passage


def read_row_text(example: Example) -> RowText:
    """Return the texts of an example by which it is recognised as one that was trained on."""
    if isinstance(example, Passage):
        if example.prompt:
            return RowText((example.prompt,), example.completion, group=example.group)
        return RowText((example.completion or "",), group=example.group)
    system = "\n".join(message["content"] for message in example.messages if message["role"] == "system")
    prompt = tuple(_turn_text(message) for message in example.asked if message["role"] != "system")
    reply = None if example.completion is None else _turn_text(example.messages[-1])
    return RowText(prompt, reply, system, example.group)


def _turn_text(message: dict[str, Any]) -> str:
    calls = message.get("tool_calls")
    return message["content"] + (json.dumps(calls, sort_keys=True, default=str) if calls else "")
