"""Where the assistant's turns lie in a chat template's text.

A template may rewrite a message, and render a turn differently once others follow it. So a message is located by
changing it, rendering the conversation again, and seeing where the two texts part.
"""

import re
from collections.abc import Sequence

from datamodules.batching.chat import ESCAPE_MARK
from datamodules.batching.template import THOUGHT_KEYS, Message, common_prefix
from datamodules.errors import InputError
from datamodules.text.rendering import Renderer, map_arguments

Spans = list[tuple[int, int]]
MARK = "\ue000"  # of Unicode's private use area
_HALF_A_TAG = re.compile(r"<[^<>\s]*$")


def find_replies(renderer: Renderer, replies: Sequence[int]) -> tuple[str, Spans]:
    """Return the conversation's text, and the characters of the messages at `replies`, each with the token that ends
    it.
    """
    text = renderer.text
    template = renderer.template
    last = len(renderer.messages) - 1
    starts = [_reply_start(renderer, index) for index in replies]
    spans = []
    for index, start, bound in zip(replies, starts, [*starts[1:], len(text)], strict=True):
        calls = "tool_calls" in renderer.messages[index]
        if index == last and template.ends_replies:
            spans.append((start, len(text)))
        elif index == last:
            end = len(text.rstrip()) if calls else _content_end(renderer, index, start)
            text = text[:end] + str((calls and template.call_end) or template.tokenizer.eos_token)
            spans.append((start, len(text)))
        elif calls:
            spans += _call_spans(renderer, index, start, bound)
        else:
            spans.append((start, _turn_end(renderer, index, start, bound)))
    return text, spans


def _reply_start(renderer: Renderer, index: int) -> int:
    """Return where the text parts from the template's prompt for this reply."""
    if index == 0:
        raise InputError(f"{renderer.place}: it opens with a reply. Put a user's or system message first.")
    text = renderer.text
    before = renderer.messages[:index]
    prompt = renderer.render(before, add_generation_prompt=True)
    offset = 0
    if not renderer.template.generation_header.endswith(prompt[len(common_prefix(prompt, text)) :]):
        # They part at an earlier turn, so compare them from within the message before the reply.
        marked = mark_middle(before[-1])
        offset = _locate(renderer, index - 1, marked)
        marked_prompt = renderer.render([*before[:-1], marked], add_generation_prompt=True)
        prompt = prompt[len(common_prefix(prompt, marked_prompt)) :]
    shared = common_prefix(prompt, text[offset:])
    # Where the reply continues the assistant's turn, only the prompt ends that turn.
    unshared = prompt[len(shared) :].removeprefix(renderer.template.turn_end or "").lstrip()
    if not (prompt and renderer.template.generation_header.endswith(unshared)):
        raise _cannot_find(renderer, index)
    if shared != prompt:  # `<think>` in the prompt shares its first letters with `<tool_call>` in the text
        shared = _HALF_A_TAG.sub("", shared)
    return offset + len(shared)


def _turn_end(renderer: Renderer, index: int, start: int, bound: int) -> int:
    template = renderer.template
    if not (template.ends_replies and template.turn_end):
        return _content_end(renderer, index, start)
    if any(key in renderer.messages[index] for key in THOUGHT_KEYS):  # the same token may end the thought
        start = _content_end(renderer, index, start)
    return _after_token(renderer, index, template.turn_end, start, bound)


def _call_spans(renderer: Renderer, index: int, start: int, bound: int) -> Spans:
    """Return the spans of a turn with tool calls, without the results that the template may put inside it."""
    message = renderer.messages[index]
    token = renderer.template.call_end or renderer.template.turn_end
    *calls, last_call = message["tool_calls"]
    marked = map_arguments(lambda arguments: arguments | {MARK: 0}, {"tool_calls": [last_call]})["tool_calls"]
    in_last_call = _locate(renderer, index, message | {"tool_calls": calls + marked})
    in_next_message = _locate(renderer, index + 1, mark_middle(renderer.messages[index + 1]))
    if not token or in_last_call < start:
        raise _cannot_find(renderer, index)
    end = _after_token(renderer, index, token, in_last_call, min(bound, in_next_message))
    if message["content"].strip():
        content_start = _locate(renderer, index, message | {"content": MARK + message["content"].lstrip()})
        if end <= content_start < bound:  # Gemma 4 puts it after the results
            content_end = _content_end(renderer, index, content_start)
            ends_turn = renderer.text.startswith(renderer.template.turn_end or "", content_end)
            content_end = _turn_end(renderer, index, content_start, bound) if ends_turn else content_end
            return [(start, end), (content_start, content_end)]
    return [(start, end)]


def _content_end(renderer: Renderer, index: int, start: int) -> int:
    message = renderer.messages[index]
    if not message["content"].strip():
        return start
    end = _locate(renderer, index, message | {"content": message["content"].rstrip() + MARK})
    if end < start:
        raise _cannot_find(renderer, index)
    return end


def _after_token(renderer: Renderer, index: int, token: str, start: int, bound: int) -> int:
    """Return the end of the first such control token. The space after a turn's end belongs to the turn."""
    space = r"\s*" if token == renderer.template.turn_end else ""
    match = re.compile(rf"(?<!{ESCAPE_MARK}){re.escape(token)}{space}").search(renderer.text, start, bound)
    if not match:
        raise _cannot_find(renderer, index)
    return match.end()


def _locate(renderer: Renderer, index: int, changed: Message) -> int:
    """Return the first character that differs when `changed` replaces the message at `index`."""
    messages = [*renderer.messages[:index], changed, *renderer.messages[index + 1 :]]
    return len(common_prefix(renderer.text, renderer.render(messages)))


def mark_middle(message: Message) -> Message:
    """Return the message with a mark in its middle, since templates trim a message's ends and look for tags there."""
    content = message["content"]
    middle = len(content.rstrip()) - len(content.strip()) // 2
    return message | {"content": content[:middle] + MARK + content[middle:]}


def _cannot_find(renderer: Renderer, index: int) -> InputError:
    return InputError(
        f"{renderer.place}: cannot find message {index + 1} in the text of {renderer.template.name}. "
        "Give that reply a prompt/completion row of its own."
    )
