"""Examples as tokens, with the places of those to learn."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np

from datamodules.batching.chat import ChatFormat
from datamodules.batching.template import common_prefix
from datamodules.errors import InputError
from datamodules.limits import read_limit
from datamodules.text.coverage import require_all_shown
from datamodules.text.example import Conversation, Example, Passage
from datamodules.text.excerpts import find_replies_by_excerpt
from datamodules.text.rendering import Renderer, has_thought
from datamodules.text.spans import Spans

AT_ONCE = 512  # rows to a call of the tokenizer, whose offsets take far more memory than the ids
_EMPTY_THOUGHT = re.compile(r"<think>\s*(</think>\s*)?$")


@dataclass(frozen=True)
class Encoded:
    """A tokenised example. It ends with its last trained token, since what follows teaches nothing."""

    ids: np.ndarray
    trained: np.ndarray  # places in `ids`, from 1 up: nothing predicts the first token

    @classmethod
    def of_reply(cls, prompt: list[int], reply: list[int]) -> "Encoded":
        """Return a prompt with a reply that a model has generated, whose tokens count as the trained ones."""
        return cls(np.array(prompt + reply), np.arange(len(prompt), len(prompt) + len(reply)))

    @classmethod
    def untrained(cls, ids: Sequence[int] | np.ndarray) -> "Encoded":
        """Return a prompt, or a text that is scored as a whole."""
        return cls(np.asarray(ids, np.int32), np.empty(0, np.int32))

    @property
    def is_trained(self) -> np.ndarray:
        """For each token, whether it is trained."""
        is_trained = np.zeros(len(self.ids), bool)
        is_trained[self.trained] = True
        return is_trained

    def cut(self, length: int) -> "Encoded":
        trained = self.trained[self.trained < length]
        return Encoded(self.ids[: trained.max(initial=-1) + 1], trained)


@dataclass(frozen=True)
class Encoder:
    """Tokenises examples to the same ids as TRL, and marks the tokens that are trained.

    Args:
        chat: The model's chat format.
        train_on_prompts: Learn every token, not only replies and completions.
        keep_control_tokens: Take the name of a control token in the data for that token.
        sampled_replies: The replies are a policy's samples, to be scored: a template may drop their thoughts.
    """

    chat: ChatFormat
    train_on_prompts: bool = False
    keep_control_tokens: bool = False
    sampled_replies: bool = False
    _shown_shapes: set[object] = field(default_factory=set, init=False, repr=False, compare=False)

    def encode(self, examples: Sequence[Example]) -> Iterator[Encoded]:
        for plain, run in _runs_of_one_kind(examples):
            texts, spans = zip(*map(self._lay_out, run), strict=True)
            for tokens, span in zip(self.chat.tokenize(texts, add_special_tokens=plain), spans, strict=True):
                if self.train_on_prompts:
                    bounds = [(1, len(tokens.ids))]
                else:
                    bounds = [(max(1, tokens.within(start)), tokens.within(end)) for start, end in span]
                places = np.concatenate([np.arange(start, end, dtype=np.int32) for start, end in bounds])
                yield Encoded(np.array(tokens.ids, np.int32), places).cut(len(tokens.ids))

    def encode_prompts(self, examples: Sequence[Example]) -> Iterator[list[int]]:
        """Yield the tokens to continue: each example's prompt, or all of a running text."""
        for plain, run in _runs_of_one_kind(examples):
            texts = list(map(self._prompt_text, run))
            yield from (tokens.ids for tokens in self.chat.tokenize(texts, add_special_tokens=plain))

    def encode_continuations(self, prompt: str, continuations: Sequence[str]) -> list[Encoded]:
        """Tokenise plain continuations of a prompt, to score their likelihood. They get no end token."""
        rows = self.encode([Passage("an option", prompt, continuation) for continuation in continuations])
        return [row.cut(len(row.ids) - 1) for row in rows]

    def encode_opening(self, example: Example, opening: str) -> tuple[list[int], list[int]]:
        """Tokenise a prompt with the start of a reply.

        Return the ids, and where each message of the prompt ends, but for a system message.
        """
        if isinstance(example, Passage):
            [tokens] = self.chat.tokenize([self._escape(example.prompt + opening)], add_special_tokens=True)
            return tokens.ids, [tokens.within(len(self._escape(example.prompt)))]
        renderer = self._renderer(example, len(example.messages), replies=())
        prompt = renderer.prompt(thought_follows="</think>" in opening)
        if opening.lstrip().startswith("<think>"):  # it brings its own, in place of any that the prompt ends in
            prompt = _EMPTY_THOUGHT.sub("", prompt)
        text = prompt + self._escape(opening)
        [tokens] = self.chat.tokenize([text])
        counts = [number for number, message in enumerate(example.messages, 1) if message["role"] != "system"]
        shared = [common_prefix(text, renderer.render(renderer.messages[:count])) for count in counts]
        return tokens.ids, [tokens.within(len(prefix)) for prefix in shared]

    def expect_replies_like(self, counts: Counter[str]) -> None:
        """Have generated replies begin with a thought if most training rows' last replies do, by `count_thoughts`."""
        if counts["last_replies"]:
            self.chat.template.trained_to_think = 2 * counts["last_thoughts"] > counts["last_replies"]

    def show(self, encoded: Encoded) -> str:
        """Return the text, with its trained tokens between ⟦ and ⟧."""
        runs = groupby(zip(encoded.ids.tolist(), encoded.is_trained, strict=True), lambda pair: pair[1])
        texts = [(self.chat.decode([token for token, _ in run]), marked) for marked, run in runs]
        return "".join(f"⟦{text}⟧" if marked else text for text, marked in texts)

    def _lay_out(self, example: Example) -> tuple[str, Spans]:
        """Return the text, and the spans of characters to learn."""
        end_token = str(self.chat.tokenizer.eos_token)
        if isinstance(example, Passage):
            if example.completion is None:
                raise InputError(f"{example.place}: completion: missing.")
            prompt = self._escape(example.prompt)
            completion = self._escape(example.completion)
            ended = self.keep_control_tokens and completion.endswith(end_token)
            text = prompt + completion + ("" if ended else end_token)
            return text, [(len(prompt), len(text))]

        if not example.replies:
            raise InputError(f"{example.place}: there is no reply by the assistant to learn.")
        renderer = self._renderer(example, len(example.messages), () if self.sampled_replies else example.replies)
        return find_replies_by_excerpt(renderer, example.replies)

    def _prompt_text(self, example: Example) -> str:
        if isinstance(example, Passage):
            return self._escape(example.opening)
        replied = len(example.asked) < len(example.messages)
        renderer = self._renderer(example, len(example.asked), replies=())
        return renderer.prompt(thought_follows=replied and has_thought(example.messages[-1]))

    def _renderer(self, conversation: Conversation, count: int, replies: Sequence[int]) -> Renderer:
        """Return a renderer for the first `count` messages, all of which the template must show.

        `replies` are those to be trained.
        """
        renderer = Renderer.for_conversation(conversation, count, self.chat.template, self._escape)
        require_all_shown(renderer, replies, self._shown_shapes)
        return renderer

    def _escape(self, text: str) -> str:
        return text if self.keep_control_tokens else self.chat.escape(text)


def count_thoughts(examples: Sequence[Example]) -> Counter[str]:
    """Count the conversations' last replies, and those of them that have a thought."""
    chats = [example for example in examples if isinstance(example, Conversation) and example.replies]
    thoughts = sum(has_thought(chat.messages[chat.replies[-1]]) for chat in chats)
    return Counter(last_replies=len(chats), last_thoughts=thoughts)


def _refuse_huge(examples: Sequence[Example]) -> None:
    """Refuse a row that is far past any context, before it is tokenised whole at 150 bytes a character."""
    limit = read_limit("GLASSFIT_MAX_ROW_CHARACTERS")
    for example in examples:
        if (characters := sum(map(len, example.texts))) > limit:
            fault = f"{example.place}: {characters:,} characters, and the limit is {limit:,}"
            raise InputError(f"{fault}. Split the row, or raise GLASSFIT_MAX_ROW_CHARACTERS in the environment.")


def _runs_of_one_kind(examples: Sequence[Example]) -> Iterator[tuple[bool, list[Example]]]:
    """Yield runs of passages and runs of conversations apart.

    A template writes its own opening tokens, whereas plain text needs the tokenizer's.
    """
    _refuse_huge(examples)
    for first in range(0, len(examples), AT_ONCE):
        for plain, run in groupby(examples[first : first + AT_ONCE], lambda example: isinstance(example, Passage)):
            yield plain, list(run)
