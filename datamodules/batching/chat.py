"""Text in the tokens that a model expects."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

from transformers import PreTrainedTokenizerBase

from datamodules.batching.template import ChatTemplate
from datamodules.errors import InputError

TYPED = "\ud800"  # stands before a control token's name that a user typed; no valid text holds a lone surrogate


@dataclass(frozen=True)
class Tokens:
    """Each id, with the characters of the text at which it starts and ends."""

    ids: list[int]
    starts: list[int]
    ends: list[int]

    def within(self, characters: int) -> int:
        """How many tokens lie wholly within the first `characters`."""
        return bisect_right(self.ends, characters)


@dataclass(frozen=True)
class Exchange:
    """`ids[context]` is the message's context, and `ids[reply_start:]` the reply with the token that ends it."""

    ids: tuple[int, ...]
    context: slice
    reply_start: int

    @property
    def prompt(self) -> tuple[int, ...]:
        return self.ids[: self.reply_start]

    @property
    def reply_length(self) -> int:
        return len(self.ids) - self.reply_start


class ChatFormat:
    """Wraps text in the model's chat template, and tokenises it.

    Texts are tokenised whole, so their ids are the template's own, with one exception: the name of a control token in
    text that went through `escape` is spelled out.

    Args:
        tokenizer: The model's tokenizer.
        max_length: The most positions that the model can take, if it has a limit.
        takes_trees: Whether the model reads a prefix tree correctly.
        pad_id: What the model's configuration calls padding. Its sequence classifier reads the last other token.
    """

    embedded_tokens: int | None = None  # the rows of the model's embedding, where that is known

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        max_length: int | None = None,
        takes_trees: bool = False,
        pad_id: int | None = None,
    ) -> None:
        self.tokenizer, self.max_length, self.takes_trees, self.pad_id = tokenizer, max_length, takes_trees, pad_id
        if tokenizer.eos_token is None:
            raise InputError(f"The tokenizer of {tokenizer.name_or_path} has no end token. Set its eos_token.")
        added = tokenizer.added_tokens_decoder
        self._controls = {*tokenizer.all_special_ids, *(index for index in added if added[index].special)}
        names = sorted(tokenizer.convert_ids_to_tokens(list(self._controls)), key=len, reverse=True)
        self.control_names = re.compile("|".join(map(re.escape, names)))

        self.template = template = ChatTemplate(tokenizer, self.control_names)
        end = self.control_names.search(template.closing)
        self._closing = template.closing[: end.end()] if end else str(tokenizer.eos_token)
        self.end_id = self.encode([("", "?", "?")])[0].ids[-1]  # the token that ends a reply
        call_ends = tokenizer.encode(template.call_end, add_special_tokens=False) if template.call_end else []
        self.stop_ids: frozenset[int] = frozenset({self.end_id, tokenizer.eos_token_id, *call_ends})

    def escape(self, text: str) -> str:
        return self.control_names.sub(lambda name: TYPED + name[0], text)

    def tokenize(self, texts: Sequence[str], *, add_special_tokens: bool = False) -> list[Tokens]:
        if not texts:
            return []
        bare = [text.replace(TYPED, "") for text in texts]
        found = self.tokenizer(bare, add_special_tokens=add_special_tokens, return_offsets_mapping=True, verbose=False)
        return [
            self._spell_typed(*each) for each in zip(texts, found["input_ids"], found["offset_mapping"], strict=True)
        ]

    def encode(self, exchanges: Sequence[tuple[str, str, str]]) -> list[Exchange]:
        """Tokenise (context, request, reply) triples. The user's message is the context followed by the request."""
        opening, handover = self.template.opening, self.template.handover
        framed = [
            (opening + self.escape(context), self.escape(request) + handover, self.escape(reply))
            for context, request, reply in exchanges
        ]
        encoded = []
        for (through_context, rest, _), tokens in zip(
            framed, self.tokenize(["".join(parts) + self._closing for parts in framed]), strict=True
        ):
            start = tokens.within(len(opening))
            context = slice(start, max(start, bisect_left(tokens.starts, len(through_context))))
            encoded.append(Exchange(tuple(tokens.ids), context, tokens.within(len(through_context) + len(rest))))
        return encoded

    def spell(self, text: str) -> list[int]:
        """Tokenise bare text, with no template and no control tokens."""
        ids = self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)
        self.require_embedded(ids)
        return ids

    def require_embedded(self, ids: Sequence[int]) -> None:
        """Refuse a token that was added to the tokenizer alone. A published one may have such tokens, left unused."""
        if self.embedded_tokens and (last := max(ids, default=0)) >= self.embedded_tokens:
            raise InputError(
                f"The tokenizer has the added token {self.tokenizer.convert_ids_to_tokens(last)!r}, and the model has "
                "no embedding for it. Call model.resize_token_embeddings(len(tokenizer)), and save the model again."
            )

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def read_reply(self, ids: Sequence[int], strip: bool = True) -> tuple[str, bool]:
        """A generated reply's text, and whether it ended before its limit.

        Stripping also removes what the template writes before every reply, such as Qwen3's empty thought.
        """
        finished = ids[-1] in self.stop_ids
        text = self.decode(ids[: len(ids) - finished])
        if strip:
            text = text.removeprefix(self.template.handover.removeprefix(self.template.generation_header)).strip()
        return text, finished

    def _spell_typed(self, text: str, ids: list[int], offsets: list[tuple[int, int]]) -> Tokens:
        """`offsets` are into `text` without its marks; the result's are into `text`."""
        marks = [mark.start() - n for n, mark in enumerate(re.finditer(TYPED, text))]
        tokens, last = Tokens([], [], []), 0
        for token, (start, end) in zip(ids, offsets, strict=True):
            if marks:
                start, end = start + bisect_left(marks, start), end + bisect_left(marks, end)
            typed = marks and token in self._controls and TYPED in text[start:end]
            last = max(last, end)  # a token that the tokenizer appends has no characters of its own
            for each in self.spell(text[start:end].replace(TYPED, "")) if typed else [token]:
                tokens.ids.append(each)
                tokens.starts.append(start)
                tokens.ends.append(last)
        self.require_embedded(tokens.ids)
        return tokens
