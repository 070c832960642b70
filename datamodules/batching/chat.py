"""A message and its reply, in the tokens that a model expects."""

from collections.abc import Sequence
from dataclasses import dataclass

from transformers import PreTrainedTokenizerBase

from datamodules.errors import InputError

_MESSAGE, _REPLY = "\ue000message\ue000", "\ue000reply\ue000"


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
    """Wraps text in the model's chat template, or as "<message>\\nAnswer: <reply><eos>" if it has none.

    Args:
        tokenizer: The model's tokenizer.
        max_length: The most positions that the model can take, if it has a limit.
        takes_trees: Whether the model reads a prefix tree correctly.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, max_length: int | None = None, takes_trees: bool = False
    ) -> None:
        self.tokenizer, self.max_length, self.takes_trees = tokenizer, max_length, takes_trees
        added = tokenizer.added_tokens_decoder
        self._controls = {*tokenizer.all_special_ids, *(index for index in added if added[index].special)}
        if tokenizer.chat_template:
            turns = [{"role": "user", "content": _MESSAGE}, {"role": "assistant", "content": _REPLY}]
            text = str(tokenizer.apply_chat_template(turns, tokenize=False))
        else:
            text = f"{_MESSAGE}\nAnswer: {_REPLY}"
        self._opening, _, rest = text.partition(_MESSAGE)
        self._handover, found, self._closing = rest.partition(_REPLY)
        if not found:
            raise InputError(f"The chat template of {tokenizer.name_or_path} drops the user's or the assistant's text.")
        if not self._controls.intersection(tokenizer.encode(self._closing, add_special_tokens=False)):
            if tokenizer.eos_token is None:
                raise InputError(f"The tokenizer of {tokenizer.name_or_path} has no end token. Set its eos_token.")
            self._closing = tokenizer.eos_token
        end_of_turn = self.encode([("", "?", "?")])[0].ids[-1]
        self.stop_ids = frozenset({end_of_turn, tokenizer.eos_token_id} - {None})

    def encode(self, exchanges: Sequence[tuple[str, str, str]]) -> list[Exchange]:
        """Tokenise (context, request, reply) triples. The user's message is the context followed by the request.

        Each exchange is tokenised whole, so its ids are the template's own, with one exception: the name of a control
        token inside the three texts is spelled out as plain text.
        """
        if not exchanges:
            return []
        texts = [
            f"{self._opening}{context}{request}{self._handover}{reply}{self._closing}"
            for context, request, reply in exchanges
        ]
        encoded = self.tokenizer(
            texts, add_special_tokens=not self.tokenizer.chat_template, return_offsets_mapping=True, verbose=False
        )
        tokens = zip(texts, encoded["input_ids"], encoded["offset_mapping"], exchanges, strict=True)
        return [self._locate(text, ids, offsets, *parts) for text, ids, offsets, parts in tokens]

    def spell(self, text: str) -> list[int]:
        """Tokenise bare text, with no template and no control tokens."""
        return self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)).strip()

    def _locate(
        self, text: str, tokens: list[int], offsets: list[tuple[int, int]], context: str, request: str, reply: str
    ) -> Exchange:
        context_start = len(self._opening)
        context_end = context_start + len(context)
        message_end = context_end + len(request)
        reply_start = message_end + len(self._handover)
        reply_end = reply_start + len(reply)

        ids: list[int] = []
        before_context = through_context = before_reply = 0
        for token, (start, end) in zip(tokens, offsets, strict=True):
            control = token in self._controls
            typed = (end > context_start and start < message_end) or (end > reply_start and start < reply_end)
            # A control token may swallow the space beside it, so it is the user's only if its name lies in their text.
            if control and typed and text[start:end].strip() in f"{context}{request}\n{reply}":
                ids += self.spell(text[start:end])
                control = False
            else:
                ids.append(token)
            if end <= context_start:
                before_context = len(ids)
            if start < context_end:
                through_context = len(ids)
            if end <= reply_start:
                before_reply = len(ids)
            elif control:
                break
        return Exchange(tuple(ids), slice(before_context, max(before_context, through_context)), before_reply)
