"""A model's chat template, and what rendering sample conversations reveals about it."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from os.path import commonprefix
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from datamodules.errors import InputError

Message = dict[str, Any]

TODAY = datetime(2024, 7, 26)  # the date of Llama 3.1's template, which Llama 3.2's falls back to without a clock
THOUGHT_KEYS = ("reasoning_content", "thinking", "reasoning")
REQUEST, REPLY, THOUGHT, ARGUMENT, RESULT = (f"Zq{name}qZ" for name in ("ask", "reply", "thought", "arg", "result"))
_THINKS_KEY = "glassfit_thinking"  # in an export's tokenizer_config.json
# Each of these goes before a template. Jinja drops the line break that follows a block.
_THINKING_DEFAULTS = {
    False: "{% if enable_thinking is not defined %}{% set enable_thinking = false %}{% endif %}\n",
    True: "{% if enable_thinking is not defined %}{% set enable_thinking = true %}{% endif %}\n",
}
_DATE_FIELDS = {f"%{code}": TODAY.strftime(f"%{code}") for code in "aAbBcdHIjmMpSwxXyYzZ"} | {
    "%-d": str(TODAY.day),
    "%e": f"{TODAY.day:2}",
    "%-m": str(TODAY.month),
    "%F": TODAY.date().isoformat(),
}
_FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f" | replace('{code}', '{value}')" for code, value in _DATE_FIELDS.items())
    + " }}{% endmacro %}\n"
)
_PLAIN_TEMPLATE = (
    "{% for m in messages %}"
    "{% if m.role == 'assistant' %}Answer: {{ m.content }}{{ eos_token }}{% else %}{{ m.content }}\n{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}Answer:{% endif %}"
)
_ASKED = {"role": "user", "content": REQUEST}
_REPLIED = {"role": "assistant", "content": REPLY}


def shared_start(*texts: str) -> str:
    return commonprefix(texts)  # noqa: RUF071 (these are no paths)


class ChatTemplate:
    """Renders messages as text. A tokenizer without a template is given "<message>\\nAnswer: <reply><eos>".

    A template that asks for the date gets `TODAY`, so that a run does not depend on the day.

    Args:
        tokenizer: The model's tokenizer.
        control_names: Matches the name of any of its control tokens.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, control_names: re.Pattern[str]) -> None:
        self.tokenizer, self.control_names = tokenizer, control_names
        model = tokenizer.name_or_path or "the model"
        self.name = f"the chat template of {model}"
        if not tokenizer.chat_template:
            adds_bos = tokenizer.encode("a")[0] == tokenizer.bos_token_id
            tokenizer.chat_template = "{{ bos_token }}" * adds_bos + _PLAIN_TEMPLATE
            self.name = f"the plain template that stands in for a chat template of {model}"
        if isinstance(named := tokenizer.chat_template, dict):
            tokenizer.chat_template = {key: _prepare(source) for key, source in named.items()}
        else:
            tokenizer.chat_template = _prepare(tokenizer.chat_template)
        self.trained_to_think = bool(tokenizer.init_kwargs.get(_THINKS_KEY))
        self.thinking: bool | None = None  # the user's choice, which overrides that

        self.opening, _, rest = self.render([_ASKED, _REPLIED]).partition(REQUEST)
        self.handover, found, self.closing = rest.partition(REPLY)
        if not found:
            raise InputError(f"The user's or the assistant's text is dropped by {self.name}.")
        self.ends_replies = bool(control_names.search(self.closing))  # if not, the tokenizer's end token does

    def render(self, messages: Sequence[Message], **options: Any) -> str:
        try:
            return str(self.tokenizer.apply_chat_template(list(messages), tokenize=False, **options))
        except (TemplateError, TypeError, ValueError) as error:
            raise InputError(f"{self.name} refuses these messages: {error}") from error

    def render_prompt(self, messages: Sequence[Message], thought_follows: bool = False, **options: Any) -> str:
        """The text from which to generate a reply: the start of what training on that reply would see.

        Args:
            messages: What to reply to.
            thought_follows: Whether the data's own reply to them begins with a thought.
            options: For the template, such as `tools`.
        """
        thinks = self._thinks(thought_follows)
        if self._prompt_fits[thinks]:
            return self.render(messages, add_generation_prompt=True, **options)
        return self._up_to_reply(messages, thinks, **options)

    def save(self, folder: Path) -> None:
        """Save the tokenizer, so that `apply_chat_template` begins a reply as training did, if the template can."""
        thinks, template = self._thinks(), self.tokenizer.chat_template
        self.tokenizer.init_kwargs.pop(_THINKS_KEY, None)
        if thinks:
            self.tokenizer.init_kwargs[_THINKS_KEY] = True
        if isinstance(template, str) and not self._prompt_fits[thinks]:
            switched = self._sample([_ASKED], add_generation_prompt=True, enable_thinking=thinks)
            unswitched = self._sample([_ASKED], add_generation_prompt=True)
            if switched not in ("", unswitched) and self._up_to_reply([_ASKED], thinks).startswith(switched):
                self.tokenizer.chat_template = _THINKING_DEFAULTS[thinks] + template
        try:
            self.tokenizer.save_pretrained(folder)
        finally:
            self.tokenizer.chat_template = template

    @cached_property
    def generation_header(self) -> str:
        """What the template's own prompt has after a user's message."""
        return self._sample([_ASKED], add_generation_prompt=True).partition(REQUEST)[2]

    @cached_property
    def turn_end(self) -> str | None:
        """The control token that ends a reply in mid-conversation."""
        text = self._sample([_ASKED, _REPLIED, {"role": "user", "content": RESULT}, _REPLIED])
        found = self.control_names.search(text.partition(REPLY)[2].partition(RESULT)[0])
        return found[0] if found else None

    @cached_property
    def call_end(self) -> str | None:
        """The control token at which a model stops to wait for a tool's result."""
        call = _call(self.write_arguments({"key": ARGUMENT}))
        result = {"role": "tool", "name": "tool", "tool_call_id": call["tool_calls"][0]["id"], "content": RESULT}
        closing = self._sample([_ASKED, call]).partition(ARGUMENT)[2]
        between = self._sample([_ASKED, call, result, _REPLIED]).partition(ARGUMENT)[2].partition(RESULT)[0]
        if not (closing and between):
            return None
        shared = len(shared_start(closing, between))
        tokens = list(self.control_names.finditer(between))
        if not self.ends_replies:  # as in GLM, the token that opens the next turn ends this one
            return next((token[0] for token in tokens if token.start() >= shared), None)
        if any(token[0] == self.turn_end for token in tokens):
            return self.turn_end
        return next((token[0] for token in reversed(tokens) if token.end() <= shared), None)

    @cached_property
    def thought_key(self) -> str | None:
        """The field of a message in which the template looks for reasoning, if it does."""
        for message in (_REPLIED, _call(self.write_arguments({}))):
            for key in THOUGHT_KEYS:
                if THOUGHT in self._sample([_ASKED, message | {key: THOUGHT}]):
                    return key
        return None

    def write_arguments(self, arguments: dict[str, Any]) -> dict[str, Any] | str:
        """A call's arguments in the form that the template takes: an object, or for DeepSeek's, JSON."""
        return json.dumps(arguments, ensure_ascii=False) if self._takes_json_text else arguments

    @cached_property
    def _takes_json_text(self) -> bool:
        arguments = {"key": ARGUMENT}
        text = self._sample([_ASKED, _call(arguments)])
        takes_objects = ARGUMENT in text and repr(arguments) not in text
        return not takes_objects and ARGUMENT in self._sample([_ASKED, _call(json.dumps(arguments))])

    def _thinks(self, thought_follows: bool = False) -> bool:
        return (thought_follows or self.trained_to_think) if self.thinking is None else self.thinking

    @cached_property
    def _prompt_fits(self) -> dict[bool, bool]:
        """Whether the template's own prompt is how a trained reply begins, without and with a thought."""
        header = self.generation_header
        # A last space or line break would be one token in the prompt, and part of a longer one in training.
        stops_short = header.endswith(" ") or header.rstrip().endswith("<think>")
        with_thought = self._up_to_reply([_ASKED], thinks=True).partition(REQUEST)[2]
        shows_thought = with_thought != self.handover.rstrip(" ")
        return {
            False: self.handover.startswith(header) and not stops_short,
            True: with_thought.startswith(header) or not shows_thought,
        }

    def _up_to_reply(self, messages: Sequence[Message], thinks: bool, **options: Any) -> str:
        """The training text of these messages and a reply, as far as the first word of the reply or its thought."""
        reply = _REPLIED | {self.thought_key: THOUGHT} if thinks and self.thought_key else _REPLIED
        text = self.render([*messages, reply], **options).rpartition(REPLY)[0]
        before, thought, _ = text.rpartition(THOUGHT)
        return (before if thought else text).rstrip(" ")

    def _sample(self, messages: Sequence[Message], **options: Any) -> str:
        """The text, or none if the template refuses such a conversation."""
        with suppress(InputError):
            return self.render(messages, **options)
        return ""


def _prepare(source: str) -> str:
    """A template with a fixed date, and without the default that `save` gave an export's."""
    for prefix in (*_THINKING_DEFAULTS.values(), _FIXED_CLOCK):
        source = source.removeprefix(prefix)
    return _FIXED_CLOCK + source if "strftime_now" in source else source


def _call(arguments: dict[str, Any] | str) -> Message:
    call = {"id": "123456789", "type": "function", "function": {"name": "tool", "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}
