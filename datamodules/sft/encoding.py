"""Examples as tokens, with the places of those to learn."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from os.path import commonprefix
from typing import Any

import numpy as np

from datamodules.batching.chat import TYPED, ChatFormat
from datamodules.errors import InputError
from datamodules.sft.example import Conversation, Example, Passage

AT_ONCE = 512  # rows to a call of the tokenizer, whose offsets take far more memory than the ids
Spans = list[tuple[int, int]]


@dataclass(frozen=True)
class Encoded:
    """It ends with its last trained token: what follows that teaches nothing."""

    ids: np.ndarray
    trained: np.ndarray  # places in `ids`, from 1 up: nothing predicts the first token

    def cut(self, length: int) -> "Encoded":
        trained = self.trained[self.trained < length]
        return Encoded(self.ids[: trained.max(initial=-1) + 1], trained)


@dataclass(frozen=True)
class Encoder:
    """Tokenises examples as TRL does.

    Args:
        chat: The model's chat format.
        train_on_prompts: Learn every token, not only replies and completions.
        keep_control_tokens: Take the name of a control token in the data for that token.
    """

    chat: ChatFormat
    train_on_prompts: bool = False
    keep_control_tokens: bool = False

    def encode(self, examples: Sequence[Example]) -> Iterator[Encoded]:
        for plain, run in _runs_of_one_kind(examples):
            texts, spans = zip(*map(self._lay_out, run), strict=True)
            for tokens, own in zip(self.chat.tokenize(texts, add_special_tokens=plain), spans, strict=True):
                ranges = [range(max(1, tokens.within(start)), tokens.within(end)) for start, end in own]
                places = range(1, len(tokens.ids)) if self.train_on_prompts else [n for each in ranges for n in each]
                yield Encoded(np.array(tokens.ids, np.int32), np.array(places, np.int32)).cut(len(tokens.ids))

    def encode_prompts(self, examples: Sequence[Example]) -> Iterator[list[int]]:
        """What to continue: the prompt of each, or all of a running text."""
        for plain, run in _runs_of_one_kind(examples):
            texts = [
                self._escape(each.prompt or each.completion)
                if isinstance(each, Passage)
                else self._render(each, len(each.asked), add_generation_prompt=True)
                for each in run
            ]
            yield from (tokens.ids for tokens in self.chat.tokenize(texts, add_special_tokens=plain))

    def encode_continuations(self, prompt: str, continuations: Sequence[str]) -> list[Encoded]:
        """Plain text, whose likelihood after the prompt is wanted. It gets no end token."""
        rows = self.encode([Passage("an option", prompt, each) for each in continuations])
        return [each.cut(len(each.ids) - 1) for each in rows]

    def encode_opening(self, example: Example, opening: str) -> tuple[list[int], list[int]]:
        """The prompt and the start of a reply. Also where each of the prompt's messages ends, but for a system's."""
        if isinstance(example, Passage):
            [tokens] = self.chat.tokenize([self._escape(example.prompt + opening)], add_special_tokens=True)
            return tokens.ids, [tokens.within(len(self._escape(example.prompt)))]
        text = self._render(example, len(example.messages), add_generation_prompt=True) + self._escape(opening)
        [tokens] = self.chat.tokenize([text])
        counts = [n for n, message in enumerate(example.messages, 1) if message["role"] != "system"]
        shared = [commonprefix([text, self._render(example, n)]) for n in counts]  # noqa: RUF071 (no paths)
        return tokens.ids, [tokens.within(len(each)) for each in shared]

    def show(self, encoded: Encoded) -> str:
        """The text, with its trained tokens between ⟦ and ⟧."""
        trained = np.isin(np.arange(len(encoded.ids)), encoded.trained)
        runs = groupby(zip(encoded.ids.tolist(), trained, strict=True), lambda pair: pair[1])
        texts = [(self.chat.decode([token for token, _ in run]), marked) for marked, run in runs]
        return "".join(f"⟦{text}⟧" if marked else text for text, marked in texts)

    def _lay_out(self, example: Example) -> tuple[str, Spans]:
        """The text, and the spans of characters to learn."""
        end_token = str(self.chat.tokenizer.eos_token)
        if isinstance(example, Passage):
            if example.completion is None:
                raise InputError(f"{example.place}: completion: missing.")
            prompt, completion = self._escape(example.prompt), self._escape(example.completion)
            ended = self.keep_control_tokens and completion.endswith(end_token)
            text = prompt + completion + ("" if ended else end_token)
            return text, [(len(prompt), len(text))]

        if not example.replies:
            raise InputError(f"{example.place}: there is no reply by the assistant to learn.")
        text = self._render(example, len(example.messages))
        self._require_all_shown(example, text)
        starts = [self._reply_start(example, n, text) for n in example.replies]
        spans = []
        for n, start, bound in zip(example.replies, starts, [*starts[1:], len(text)], strict=True):
            last = n == len(example.messages) - 1
            end = len(text) if last and self.chat.ends_replies else self._reply_end(example, n, text, start, bound)
            if last and not self.chat.ends_replies:
                text, end = text[:end] + end_token, end + len(end_token)
            spans.append((start, end))
        return text, spans

    def _reply_start(self, conversation: Conversation, n: int, text: str) -> int:
        """Where the text parts from the prompt for this reply, which must be after the message before it."""
        if n == 0:
            raise InputError(f"{conversation.place}: it opens with a reply. Put a user's or system message first.")
        prompt = self._render(conversation, n, add_generation_prompt=True)
        start = len(prompt if text.startswith(prompt) else commonprefix([prompt, text]))  # noqa: RUF071 (no paths)
        before = self._escape(conversation.messages[n - 1]["content"]).strip()
        if before not in text[:start] and before in prompt:
            raise self._cannot_find(conversation, n)
        return start

    def _reply_end(self, conversation: Conversation, n: int, text: str, start: int, bound: int) -> int:
        if self._turn_end and self.chat.ends_replies:
            found = self._turn_end.search(text, start, bound)
        else:
            reply = self._escape(conversation.messages[n]["content"]).strip()
            found = re.compile(re.escape(reply)).search(text, start, bound)
        if not found:
            raise self._cannot_find(conversation, n)
        return found.end()

    @cached_property
    def _turn_end(self) -> re.Pattern[str] | None:
        """The control token that ends a reply in mid-conversation, with the space after it."""
        turns = [{"role": ("user", "assistant")[n % 2], "content": f"\ue000{n}\ue000"} for n in range(4)]
        between = self.chat.render(turns).partition("\ue0001\ue000")[2].partition("\ue0002\ue000")[0]
        name = self.chat.control_names.search(between)
        return re.compile(rf"(?<!{TYPED}){re.escape(name[0])}\s*") if name else None

    def _require_all_shown(self, conversation: Conversation, text: str) -> None:
        for n, message in enumerate(conversation.messages, 1):
            parts = [str(call.get("function", call).get("name", "")) for call in message.get("tool_calls", ())]
            # A template may rewrite a tool's result, and drop an earlier reply's reasoning.
            parts += [message["content"]] if message["role"] in {"system", "user"} else []
            if not all(self._escape(part).strip() in text for part in parts):
                raise InputError(f"{conversation.place}: the model's chat template leaves out part of message {n}.")

    def _render(self, conversation: Conversation, count: int, **options: Any) -> str:
        try:
            messages, tools = self._escape([conversation.messages[:count], conversation.tools])
            return self.chat.render(messages, tools=tools, **options)
        except InputError as error:
            raise InputError(f"{conversation.place}: {error}") from error

    def _escape(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._escape(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(self._escape, value))
        return self.chat.escape(value) if isinstance(value, str) and not self.keep_control_tokens else value

    @staticmethod
    def _cannot_find(conversation: Conversation, n: int) -> InputError:
        return InputError(
            f"{conversation.place}: cannot find message {n + 1} in the text of the model's chat template. "
            "Give that reply a prompt/completion row of its own."
        )


def _runs_of_one_kind(examples: Sequence[Example]) -> Iterator[tuple[bool, list[Example]]]:
    """A template writes its own opening tokens, whereas plain text needs the tokenizer's."""
    for first in range(0, len(examples), AT_ONCE):
        for plain, run in groupby(examples[first : first + AT_ONCE], lambda each: isinstance(each, Passage)):
            yield plain, list(run)
