"""The check that a chat template shows every part of a conversation.

Searching the text for a part proves nothing, since a tool's name or a short answer may occur elsewhere. So each part is
tagged with a word of its own, and the tags are sought in the text of the tagged conversation.
"""

import re
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass

from lightning.pytorch.utilities import rank_zero_warn

from datamodules.batching.template import THOUGHT_KEYS
from datamodules.errors import InputError
from datamodules.text.rendering import THOUGHT_END, Renderer, inline_thought

_TAG = re.compile(r"Zq\d+qZ")
_FIX = "Remove that from the data, or use a model whose template shows it."


@dataclass(frozen=True)
class _Part:
    field: str
    message: int | None  # its index, or None for the tools
    tag: str
    is_thought: bool = False


def require_all_shown(renderer: Renderer, replies: Sequence[int], shown_shapes: set[object]) -> None:
    """Refuse a conversation of which the template leaves something out, other than the thoughts of past turns.

    Args:
        renderer: The conversation.
        replies: The indices of the messages that are trained.
        shown_shapes: The sequences of roles and fields that have passed, to which this one is added.
    """
    tagged, parts = _tag_parts(renderer)
    shape = (tuple(message["role"] for message in renderer.messages), tuple(parts), tuple(replies))
    if shape not in shown_shapes:
        shown_tags = set(_TAG.findall(tagged.text))
        trained = set(replies)
        # One part of each kind is examined, since that renders the conversation again.
        first_of_kind: dict[object, _Part] = {}
        for part in (part for part in parts if part.tag not in shown_tags):
            message = {} if part.message is None else tagged.messages[part.message]
            kind = (part.field, message.get("role"), "tool_calls" in message, part.message in trained)
            first_of_kind.setdefault(kind, part)
        for part in first_of_kind.values():
            _refuse_unless_past_thought(tagged, part, replies)
        shown_shapes.add(shape)

    offset = 0
    for index, message in enumerate(renderer.messages):  # a template may also cut text because of what it says
        if message["role"] in {"system", "user"}:
            content = message["content"].strip()
            found = renderer.text.find(content, offset)
            if found < 0 and content not in renderer.text:  # a system message may have been moved
                raise InputError(f"{renderer.place}: {renderer.template.name} leaves out part of message {index + 1}.")
            offset = max(offset, found)


def _refuse_unless_past_thought(tagged: Renderer, part: _Part, replies: Sequence[int]) -> None:
    name = tagged.template.name
    if part.message is None:
        raise InputError(f"{tagged.place}: {name} leaves out the row's `tools`. {_FIX}")
    only_context = part.is_thought and part.message not in replies
    # gpt-oss takes the text beside a call for a thought.
    may_be_thought = part.is_thought or (part.field == "`content`" and "tool_calls" in tagged.messages[part.message])
    if only_context or (may_be_thought and part.tag in tagged.render(tagged.messages[: part.message + 1])):
        rank_zero_warn(
            f"The thoughts of past turns are left out by {name}, as they are when the model is in use. "
            "To train on one, end a row with its turn."
        )
    else:
        raise InputError(f"{tagged.place}: {name} leaves out {part.field} of message {part.message + 1}. {_FIX}")


def _tag_parts(renderer: Renderer) -> tuple[Renderer, list[_Part]]:
    messages = [deepcopy(message) if "tool_calls" in message else dict(message) for message in renderer.messages]
    tools = deepcopy(renderer.tools)
    parts: list[_Part] = []

    def new_tag(field: str, message: int | None, is_thought: bool = False) -> str:
        parts.append(_Part(field, message, f"Zq{len(parts)}qZ", is_thought))
        return parts[-1].tag

    for index, message in enumerate(messages):
        for call in message.get("tool_calls", ()):
            call["function"]["name"] += new_tag("`tool_calls`", index)
            call["function"]["arguments"]["tag"] = new_tag("the arguments in `tool_calls`", index)
        for key in THOUGHT_KEYS:
            if message.get(key, "").strip():
                message[key] += new_tag(f"`{key}`", index, is_thought=True)
        if inline_thought(message):
            tag = new_tag(f"the thought before {THOUGHT_END}", index, is_thought=True)
            message["content"] = message["content"].replace(THOUGHT_END, tag + THOUGHT_END, 1)
        if message["content"].strip():
            message["content"] += new_tag("`content`", index)
    for tool in tools or ():
        function = tool["function"] if isinstance(tool.get("function"), dict) else tool
        function["name"] = f"{function.get('name', '')}{new_tag('`tools`', None)}"
    return Renderer(renderer.place, renderer.template, messages, tools), parts
