"""The data module for DPO."""

import operator
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Any

from datamodules.batching import ChatFormat
from datamodules.dpo.batches import pack_pairs
from datamodules.dpo.builtin import generate_bookings
from datamodules.errors import InputError, require_at_least
from datamodules.reward.pairs import PairDataModule
from datamodules.splits import Split
from datamodules.text import Conversation, Example
from datamodules.text.batches import PromptBatch, pack_prompts
from datamodules.text.cache.sides import Sides
from datamodules.text.encoding import Encoded, count_thoughts
from datamodules.text.pairs import Preference


class DPODataModule(PairDataModule):
    """Pairs of replies, whose tokens are scored by the language model itself.

    Args:
        chat: The model's chat format.
        replies: How many held-out prompts the model and its reference reply to, to compare their lengths. 0 for none.
    """

    builtin_description = "synthetic built-in bookings"

    def __init__(
        self, chat: ChatFormat, builtin_sizes: tuple[int, int, int] = (1024, 96, 96), replies: int = 32, **kwargs: Any
    ) -> None:
        super().__init__(chat, builtin_sizes=builtin_sizes, **kwargs)
        require_at_least(0, "data", replies=replies)
        self.replies = replies

    def collate(self) -> Callable[[list[Any]], Any]:
        return partial(pack_pairs, self.packer)

    def prompts_to_reply_to(self, split: Split) -> tuple[list[Example], list[PromptBatch]]:
        """Return a split's first `replies` different prompts, and the same as batches. All ranks get them all."""
        by_prompt = {pair.chosen.prompt: pair.chosen for pair in self.pairs[split]}
        examples = list(by_prompt.values())[: self.replies]
        prompts = [(ids, self._reply_limit(ids)) for ids in self.encoder.encode_prompts(examples)]
        size = 2 * self.batch_size  # as many texts as a batch of pairs has
        starts = range(0, len(prompts), size)
        return examples, [pack_prompts(self.packer, prompts[start : start + size]) for start in starts]

    def _generate(self, split: Split, count: int) -> list[Preference]:
        return generate_bookings(split, count, self.seed)

    def _encode_prompts(self) -> None:
        if self.to_predict is None and self.synthetic:
            self.to_predict = [pair.chosen for pair in self.examples["test"]]
        super()._encode_prompts()

    def _encode(self, examples: list[Preference], counts: Counter[str]) -> list[Sides | None]:
        counts.update(count_thoughts([pair.chosen for pair in examples]))
        return super()._encode(examples, counts)

    def _assemble(self, split: Split, rows: Sequence[Sides]) -> Sequence[Sides]:
        return rows

    def _encode_sides(self, sides: Sequence[Example]) -> Iterator[Encoded]:
        pairs = zip(sides[::2], sides[1::2], strict=True)
        marked = [side for pair in pairs for side in _mark_diverging_replies(*pair)]
        for side, encoded in zip(marked, self.encoder.encode(marked), strict=True):
            if not len(encoded.trained):
                raise InputError(f"{side.place}: the reply has no token to score.")
            yield encoded


def _mark_diverging_replies(chosen: Example, rejected: Example) -> list[Example]:
    """Have each side score all its replies from the first message in which the two conversations differ."""
    if not (isinstance(chosen, Conversation) and isinstance(rejected, Conversation)):
        return [chosen, rejected]
    shared = len(list(takewhile(bool, map(operator.eq, chosen.asked, rejected.asked))))
    marked: list[Example] = []
    for side in (chosen, rejected):
        turns = range(max(shared, 1), len(side.messages))
        marked.append(
            replace(side, replies=tuple(turn for turn in turns if side.messages[turn]["role"] == "assistant"))
        )
    return marked
