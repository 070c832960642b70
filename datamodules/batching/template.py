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

# Placeholders for the parts of sample conversations. No template holds them, so each can be found in the rendered text.
REQUEST = "ZqaskqZ"
REPLY = "ZqreplyqZ"
THOUGHT = "ZqthoughtqZ"
ARGUMENT = "ZqargqZ"
RESULT = "ZqresultqZ"

_THINKS_KEY = "glassfit_thinking"  # in an export's tokenizer_config.json
# These defaults and `_FIXED_CLOCK` are put before a template. Jinja drops the line break that follows a block.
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
_SAMPLE_REQUEST = {"role": "user", "content": REQUEST}
_SAMPLE_REPLY = {"role": "assistant", "content": REPLY}


def common_prefix(*texts: str) -> str:
    """Return the longest text with which all of these start."""
    shortest = min(texts, key=len)
    if all(text.startswith(shortest) for text in texts):  # as is usual, and far quicker than letter by letter
        return shortest
    return commonprefix(texts)  # noqa: RUF071 (these are not paths)


class ChatTemplate:
    """Renders messages as text. A tokenizer without a template is given "<message>\\nAnswer: <reply><eos>".

    A template that asks for the date gets `TODAY`, so that a run does not depend on the day.

    Args:
        tokenizer: The model's tokenizer.
        control_names: Matches the name of any of its control tokens.

    Attributes:
        name: What error messages call the template.
        before_request: In a single exchange, the text before the user's message.
        before_reply: The text between the user's message and the reply.
        after_reply: The text after the reply.
        ends_replies: Whether `after_reply` has a control token. If not, the tokenizer's end token ends a reply.
        trained_to_think: Whether the model was fine-tuned to begin its replies with a thought.
        thinking: The user's choice of whether generated replies begin with one. It overrides `trained_to_think`.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, control_names: re.Pattern[str]) -> None:
        self.tokenizer = tokenizer
        self.control_names = control_names
        model_name = tokenizer.name_or_path or "the model"
        self.name = f"the chat template of {model_name}"
        if not tokenizer.chat_template:
            adds_bos = tokenizer.encode("a")[0] == tokenizer.bos_token_id
            tokenizer.chat_template = "{{ bos_token }}" + _PLAIN_TEMPLATE if adds_bos else _PLAIN_TEMPLATE
            self.name = f"the plain template that stands in for a chat template of {model_name}"
        if isinstance(tokenizer.chat_template, dict):
            tokenizer.chat_template = {key: _prepare_source(source) for key, source in tokenizer.chat_template.items()}
        else:
            tokenizer.chat_template = _prepare_source(tokenizer.chat_template)
        self.trained_to_think = bool(tokenizer.init_kwargs.get(_THINKS_KEY))
        self.thinking: bool | None = None

        self.before_request, _, after_request = self.render([_SAMPLE_REQUEST, _SAMPLE_REPLY]).partition(REQUEST)
        if REPLY not in after_request:
            raise InputError(f"The user's or the assistant's text is dropped by {self.name}.")
        self.before_reply, _, self.after_reply = after_request.partition(REPLY)
        self.ends_replies = bool(control_names.search(self.after_reply))

    def render(self, messages: Sequence[Message], **options: Any) -> str:
        """Apply the template. Raise an `InputError` if it refuses the messages."""
        try:
            return str(self.tokenizer.apply_chat_template(list(messages), tokenize=False, **options))
        except (TemplateError, TypeError, ValueError) as error:
            raise InputError(f"{self.name} refuses these messages: {error}") from error

    def render_prompt(self, messages: Sequence[Message], thought_follows: bool = False, **options: Any) -> str:
        """Return the text from which to generate a reply: the start of what training on that reply would see.

        Args:
            messages: What to reply to.
            thought_follows: Whether the data's own reply to them begins with a thought.
            options: Variables for the template, such as `tools`.
        """
        thinks = self._should_think(thought_follows)
        if self._prompt_matches_training[thinks]:
            return self.render(messages, add_generation_prompt=True, **options)
        return self._render_up_to_reply(messages, thinks, **options)

    def save(self, folder: Path) -> None:
        """Save the tokenizer, so that `apply_chat_template` begins a reply as training did, if the template can."""
        thinks = self._should_think()
        source = self.tokenizer.chat_template
        self.tokenizer.init_kwargs.pop(_THINKS_KEY, None)
        if thinks:
            self.tokenizer.init_kwargs[_THINKS_KEY] = True
        if isinstance(source, str) and self._needs_thinking_default(thinks):
            self.tokenizer.chat_template = _THINKING_DEFAULTS[thinks] + source
        try:
            self.tokenizer.save_pretrained(folder)
        finally:
            self.tokenizer.chat_template = source

    @cached_property
    def generation_header(self) -> str:
        """The text that follows a user's message in the template's own generation prompt."""
        return self._try_render([_SAMPLE_REQUEST], add_generation_prompt=True).partition(REQUEST)[2]

    @cached_property
    def turn_end(self) -> str | None:
        """The control token that ends a reply in mid-conversation."""
        text = self._try_render([_SAMPLE_REQUEST, _SAMPLE_REPLY, {"role": "user", "content": RESULT}, _SAMPLE_REPLY])
        token = self.control_names.search(_text_between(text, REPLY, RESULT))
        return token[0] if token else None

    @cached_property
    def call_end(self) -> str | None:
        """The control token at which a model stops to wait for a tool's result."""
        call = _sample_call(self.write_arguments({"key": ARGUMENT}))
        result = {"role": "tool", "name": "tool", "tool_call_id": call["tool_calls"][0]["id"], "content": RESULT}
        after_final_call = self._try_render([_SAMPLE_REQUEST, call]).partition(ARGUMENT)[2]
        with_result = self._try_render([_SAMPLE_REQUEST, call, result, _SAMPLE_REPLY])
        before_result = _text_between(with_result, ARGUMENT, RESULT)
        if not (after_final_call and before_result):
            return None
        end_of_call = len(common_prefix(after_final_call, before_result))
        tokens = list(self.control_names.finditer(before_result))
        if not self.ends_replies:  # as in GLM, the token that opens the next turn ends this one
            return next((token[0] for token in tokens if token.start() >= end_of_call), None)
        if any(token[0] == self.turn_end for token in tokens):
            return self.turn_end
        return next((token[0] for token in reversed(tokens) if token.end() <= end_of_call), None)

    @cached_property
    def thought_key(self) -> str | None:
        """The field of a message in which the template looks for reasoning, or None if it shows none."""
        for message in (_SAMPLE_REPLY, _sample_call(self.write_arguments({}))):
            for key in THOUGHT_KEYS:
                if THOUGHT in self._try_render([_SAMPLE_REQUEST, message | {key: THOUGHT}]):
                    return key
        return None

    def write_arguments(self, arguments: dict[str, Any]) -> dict[str, Any] | str:
        """Return a tool call's arguments in the form that the template takes: an object, or for DeepSeek's, JSON."""
        return json.dumps(arguments, ensure_ascii=False) if self._takes_json_text else arguments

    @cached_property
    def _takes_json_text(self) -> bool:
        """Whether the template renders a call's arguments properly only when they are given as JSON text."""
        arguments = {"key": ARGUMENT}
        from_object = self._try_render([_SAMPLE_REQUEST, _sample_call(arguments)])
        if ARGUMENT in from_object and repr(arguments) not in from_object:
            return False
        return ARGUMENT in self._try_render([_SAMPLE_REQUEST, _sample_call(json.dumps(arguments))])

    def _should_think(self, thought_follows: bool = False) -> bool:
        """Return whether a generated reply should begin with a thought."""
        if self.thinking is not None:
            return self.thinking
        return thought_follows or self.trained_to_think

    def _needs_thinking_default(self, thinks: bool) -> bool:
        """Return whether the template's prompt differs from training's, and `enable_thinking` would make it agree."""
        if self._prompt_matches_training[thinks]:
            return False
        with_switch = self._try_render([_SAMPLE_REQUEST], add_generation_prompt=True, enable_thinking=thinks)
        without_switch = self._try_render([_SAMPLE_REQUEST], add_generation_prompt=True)
        if with_switch in ("", without_switch):
            return False
        return self._render_up_to_reply([_SAMPLE_REQUEST], thinks).startswith(with_switch)

    @cached_property
    def _prompt_matches_training(self) -> dict[bool, bool]:
        """Whether the template's own prompt is how a trained reply begins, by whether that reply has a thought."""
        header = self.generation_header
        # A last space or line break would be one token in the prompt, and part of a longer one in training.
        ends_mid_token = header.endswith(" ") or header.rstrip().endswith("<think>")
        before_thought = self._render_up_to_reply([_SAMPLE_REQUEST], thinks=True).partition(REQUEST)[2]
        shows_thought = before_thought != self.before_reply.rstrip(" ")
        return {
            False: self.before_reply.startswith(header) and not ends_mid_token,
            True: before_thought.startswith(header) or not shows_thought,
        }

    def _render_up_to_reply(self, messages: Sequence[Message], thinks: bool, **options: Any) -> str:
        """Render these messages and a reply as for training, and cut before the reply's or its thought's first word."""
        reply = _SAMPLE_REPLY
        if thinks and self.thought_key:
            reply = reply | {self.thought_key: THOUGHT}
        text = self.render([*messages, reply], **options).rpartition(REPLY)[0]
        if THOUGHT in text:
            text = text.rpartition(THOUGHT)[0]
        return text.rstrip(" ")

    def _try_render(self, messages: Sequence[Message], **options: Any) -> str:
        """Render messages, or return "" if the template refuses such a conversation."""
        with suppress(InputError):
            return self.render(messages, **options)
        return ""


def _prepare_source(source: str) -> str:
    """Fix the date in a template's source, and remove the thinking default that `save` gave an export's."""
    for prefix in (*_THINKING_DEFAULTS.values(), _FIXED_CLOCK):
        source = source.removeprefix(prefix)
    return _FIXED_CLOCK + source if "strftime_now" in source else source


def _sample_call(arguments: dict[str, Any] | str) -> Message:
    """Return an assistant's message that only calls a tool."""
    call = {"id": "123456789", "type": "function", "function": {"name": "tool", "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _text_between(text: str, first: str, second: str) -> str:
    """Return the text after the placeholder `first`, up to the placeholder `second` or else the end."""
    after_first = text.partition(first)[2]
    return after_first.partition(second)[0]
