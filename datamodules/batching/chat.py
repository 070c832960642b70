"""Tokenising text in a model's chat format, so that control tokens which a user typed stay text."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from transformers import PreTrainedTokenizerBase

from datamodules.batching.template import ChatTemplate
from datamodules.errors import InputError

# Stands before a control token's name that a user typed. It is a lone surrogate, which no valid text holds.
ESCAPE_MARK = "\ud800"
Offsets = list[tuple[int, int]]  # the characters at which each token starts and ends


@dataclass(frozen=True)
class Tokens:
    """A tokenised text: each token's id, and the character offsets at which it starts and ends."""

    ids: list[int]
    starts: list[int]
    ends: list[int]

    @classmethod
    def from_offsets(cls, ids: list[int], offsets: Offsets) -> "Tokens":
        ends = [end for _, end in offsets]
        if ends != sorted(ends):  # a token that the tokenizer appends has no characters of its own
            ends = list(accumulate(ends, max))
        return cls(ids, [start for start, _ in offsets], ends)

    def within(self, characters: int) -> int:
        """Count the tokens that lie wholly within the first `characters` of the text."""
        return bisect_right(self.ends, characters)


@dataclass(frozen=True)
class Exchange:
    """A user's message and the reply to it, tokenised.

    `ids[context]` is the message's context, and `ids[reply_start:]` is the reply with the token that ends it.
    """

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
    text that went through `escape` is tokenised as ordinary text.

    Args:
        tokenizer: The model's tokenizer.
        max_length: The most positions that the model can take, if it has a limit.
        takes_trees: Whether the model reads a prefix tree correctly.
        pad_id: The padding token of the model's configuration. Its sequence classifier reads the last other token.

    Attributes:
        control_names: Matches the name of any control token.
        template: The chat template.
        end_id: The token that ends a reply.
        stop_ids: The tokens at which generation stops.
        embedded_tokens: The number of rows in the model's embedding, where that is known.
    """

    embedded_tokens: int | None = None

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        max_length: int | None = None,
        takes_trees: bool = False,
        pad_id: int | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self.max_length = max_length
        self.takes_trees = takes_trees
        self.pad_id = pad_id
        if tokenizer.eos_token is None:
            raise InputError(f"The tokenizer of {tokenizer.name_or_path} has no end token. Set its eos_token.")

        added_special_ids = [token_id for token_id, token in tokenizer.added_tokens_decoder.items() if token.special]
        self._control_ids = {*tokenizer.all_special_ids, *added_special_ids}
        longest_first = sorted(tokenizer.convert_ids_to_tokens(list(self._control_ids)), key=len, reverse=True)
        self.control_names = re.compile("|".join(map(re.escape, longest_first)))

        self.template = ChatTemplate(tokenizer, self.control_names)
        after_reply = self.template.after_reply
        end_token = self.control_names.search(after_reply)
        self._reply_ending = after_reply[: end_token.end()] if end_token else str(tokenizer.eos_token)
        [sample_exchange] = self.encode([("", "?", "?")])
        self.end_id = sample_exchange.ids[-1]
        call_end = self.template.call_end
        call_end_ids = tokenizer.encode(call_end, add_special_tokens=False) if call_end else []
        self.stop_ids: frozenset[int] = frozenset({self.end_id, tokenizer.eos_token_id, *call_end_ids})

    def escape(self, text: str) -> str:
        """Mark each control token's name in a user's text, so that `tokenize` treats it as ordinary text."""
        return self.control_names.sub(lambda name: ESCAPE_MARK + name[0], text)

    def tokenize(self, texts: Sequence[str], *, add_special_tokens: bool = False) -> list[Tokens]:
        """Tokenise texts as they are, adding no template. Parts of them may have gone through `escape`."""
        if not texts:
            return []
        unmarked = [text.replace(ESCAPE_MARK, "") for text in texts]
        encoding = self.tokenizer(
            unmarked, add_special_tokens=add_special_tokens, return_offsets_mapping=True, verbose=False
        )
        tokenised = []
        for text, ids, offsets in zip(texts, encoding["input_ids"], encoding["offset_mapping"], strict=True):
            if ESCAPE_MARK in text:
                ids, offsets = self._split_escaped_tokens(text, ids, offsets)
            self.require_embedded(ids)
            tokenised.append(Tokens.from_offsets(ids, offsets))
        return tokenised

    def encode(self, exchanges: Sequence[tuple[str, str, str]]) -> list[Exchange]:
        """Tokenise (context, request, reply) triples. The user's message is the context followed by the request."""
        texts = []
        boundaries = []  # in characters: where the context ends, and where the reply starts
        for context, request, reply in exchanges:
            through_context = self.template.before_request + self.escape(context)
            prompt = through_context + self.escape(request) + self.template.before_reply
            texts.append(prompt + self.escape(reply) + self._reply_ending)
            boundaries.append((len(through_context), len(prompt)))

        distinct_texts = list(dict.fromkeys(texts))  # a question's answer is also one of its choices
        tokens_by_text = dict(zip(distinct_texts, self.tokenize(distinct_texts), strict=True))
        encoded = []
        for text, (context_end, reply_start) in zip(texts, boundaries, strict=True):
            tokens = tokens_by_text[text]
            first_token = tokens.within(len(self.template.before_request))
            end_token = max(first_token, bisect_left(tokens.starts, context_end))
            encoded.append(Exchange(tuple(tokens.ids), slice(first_token, end_token), tokens.within(reply_start)))
        return encoded

    def spell(self, text: str) -> list[int]:
        """Tokenise bare text, with no template and no control tokens."""
        ids = self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)
        self.require_embedded(ids)
        return ids

    def require_embedded(self, ids: Sequence[int]) -> None:
        """Refuse a token that was added to the tokenizer but not to the model's embedding.

        Only tokens in use are checked, since a published tokenizer may have such tokens and leave them unused.
        """
        highest_id = max(ids, default=0)
        if self.embedded_tokens and highest_id >= self.embedded_tokens:
            token = self.tokenizer.convert_ids_to_tokens(highest_id)
            raise InputError(
                f"The tokenizer has the added token {token!r}, and the model has no embedding for it. "
                "Call model.resize_token_embeddings(len(tokenizer)), and save the model again."
            )

    def decode(self, ids: Sequence[int]) -> str:
        """Return the exact text of the tokens, control tokens included."""
        return str(self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def read_reply(self, ids: Sequence[int], strip: bool = True) -> tuple[str, bool]:
        """Return a generated reply's text, and whether it ended before its length limit.

        `strip` removes white space, and what the template writes before every reply, such as Qwen3's empty thought.
        """
        finished = ids[-1] in self.stop_ids
        text = self.decode(ids[:-1] if finished else ids)
        if strip:
            preamble = self.template.before_reply.removeprefix(self.template.generation_header)
            text = text.removeprefix(preamble).strip()
        return text, finished

    def _split_escaped_tokens(self, text: str, ids: list[int], offsets: Offsets) -> tuple[list[int], Offsets]:
        """Replace each control token that `escape` marked with the ordinary tokens that spell its name.

        `offsets` are into `text` without its marks. The result's are into `text` with them.
        """
        marks = re.finditer(ESCAPE_MARK, text)
        mark_offsets = [mark.start() - earlier_marks for earlier_marks, mark in enumerate(marks)]
        new_ids: list[int] = []
        new_offsets: Offsets = []
        for token_id, (start, end) in zip(ids, offsets, strict=True):
            start += bisect_left(mark_offsets, start)
            end += bisect_left(mark_offsets, end)
            replacement = [token_id]
            if token_id in self._control_ids and ESCAPE_MARK in text[start:end]:
                replacement = self.spell(text[start:end].replace(ESCAPE_MARK, ""))
            new_ids += replacement
            new_offsets += [(start, end)] * len(replacement)
        return new_ids, new_offsets
