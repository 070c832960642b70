"""A conversation in the form that one chat template takes, and its text."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from datamodules.batching.template import THOUGHT_KEYS, ChatTemplate, Message
from datamodules.errors import InputError
from datamodules.text.example import Conversation

THOUGHT_END = "</think>"


@dataclass(frozen=True)
class Renderer:
    """Renders one conversation, and variants of it. Errors name its place.

    In `messages`, each call is `{"function": {"name": ..., "arguments": {...}}}`, and a thought is under the key that
    the template reads.
    """

    place: str
    template: ChatTemplate
    messages: list[Message]
    tools: list[dict[str, Any]] | None

    @classmethod
    def for_conversation(
        cls, conversation: Conversation, count: int, template: ChatTemplate, escape: Callable[[str], str]
    ) -> "Renderer":
        """Return a renderer for a conversation's first `count` messages, with all their text put through `escape`."""
        messages = [
            _standardise(f"{conversation.place}: message {number}", message, template)
            for number, message in enumerate(conversation.messages[:count], 1)
        ]
        return cls(conversation.place, template, _map_text(escape, messages), _map_text(escape, conversation.tools))

    @cached_property
    def text(self) -> str:
        return self.render(self.messages)

    def render(self, messages: Sequence[Message], **options: Any) -> str:
        return self._apply(self.template.render, messages, **options)

    def prompt(self, thought_follows: bool) -> str:
        """Return the text from which to generate the next reply."""
        return self._apply(self.template.render_prompt, self.messages, thought_follows=thought_follows)

    def _apply(self, render: Callable[..., str], messages: Sequence[Message], **options: Any) -> str:
        written = [map_arguments(self.template.write_arguments, message) for message in messages]
        try:
            return render(written, **{"tools": self.tools} | options)
        except InputError as error:
            raise InputError(f"{self.place}: {error}") from error


def has_thought(message: Message) -> bool:
    return bool(inline_thought(message)) or any(message.get(key, "").strip() for key in THOUGHT_KEYS)


def inline_thought(message: Message) -> str:
    """Return the reasoning that a reply's content holds before a `</think>`."""
    thought, closed, _ = message["content"].partition(THOUGHT_END)
    return thought.replace("<think>", "").strip() if closed and message["role"] == "assistant" else ""


def map_arguments(change: Callable[[Any], Any], message: Message) -> Message:
    """Return the message with `change` applied to the arguments of each of its calls."""
    if "tool_calls" not in message:
        return message
    calls = [
        call | {"function": call["function"] | {"arguments": change(call["function"]["arguments"])}}
        for call in message["tool_calls"]
    ]
    return message | {"tool_calls": calls}


def _standardise(place: str, message: Message, template: ChatTemplate) -> Message:
    standard = {key: value for key, value in message.items() if key not in {*THOUGHT_KEYS, "tool_calls"}}
    thoughts = {key: message[key] for key in THOUGHT_KEYS if key in message}
    distinct = {thought for thought in thoughts.values() if thought.strip()}
    if len(distinct) > 1:
        raise InputError(f"{place} has different texts in {' and '.join(thoughts)}. Keep one.")
    standard |= {template.thought_key or next(iter(thoughts)): distinct.pop()} if distinct else thoughts
    if message.get("tool_calls"):
        standard["tool_calls"] = [_standardise_call(place, call) for call in message["tool_calls"]]
    return standard


def _standardise_call(place: str, call: dict[str, Any]) -> dict[str, Any]:
    """Return a tool call in OpenAI's nesting, with its arguments as an object."""
    outer: dict[str, Any] = {key: call[key] for key in ("id", "type") if key in call}
    function = call.get("function", {key: value for key, value in call.items() if key not in outer})
    if not (isinstance(function, dict) and function.get("name") and isinstance(function["name"], str)):
        raise InputError(f'{place} has a tool call without a name. Write {{"name": ..., "arguments": ...}}.')
    if "arguments" not in function and (others := sorted(function.keys() - {"name"})):
        raise InputError(f"{place} calls {function['name']} with `{others[0]}`. Name that field `arguments`.")
    arguments = function.get("arguments") or {}
    try:
        parsed = json.loads(arguments) if isinstance(arguments, str) else arguments
        json.dumps(parsed, allow_nan=False, ensure_ascii=False).encode()  # fails on NaN, and on half a character
    except (ValueError, TypeError, RecursionError):
        parsed = None
    if not isinstance(parsed, dict):
        shown = f"{arguments!r:.60}"
        raise InputError(f"{place}: the arguments of {function['name']} must be a JSON object, but are {shown}.")
    return {"type": "function", **outer, "function": function | {"arguments": parsed}}


def _map_text(change: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, dict):
        return {_map_text(change, key): _map_text(change, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_text(change, item) for item in value]
    return change(value) if isinstance(value, str) else value
