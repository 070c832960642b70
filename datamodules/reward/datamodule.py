"""The data module for a reward model."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from datamodules.batching import ChatFormat, WindowLoader
from datamodules.errors import InputError, setting
from datamodules.reward.batches import encode_to_score, pack_to_score
from datamodules.reward.builtin import generate_preferences
from datamodules.reward.pairs import PairDataModule
from datamodules.sequences import Mapped
from datamodules.splits import Split
from datamodules.text import Example
from datamodules.text.cache.sides import Sides
from datamodules.text.encoding import Encoded
from datamodules.text.pairs import Preference, read_to_score


class PreferenceDataModule(PairDataModule):
    """Pairs of replies, each side as a whole text to be scored.

    Args:
        chat: The model's chat format.
    """

    def __init__(self, chat: ChatFormat, **kwargs: Any) -> None:
        super().__init__(chat, max_new_tokens=1, **kwargs)

    def collate(self) -> Callable[[list[Any]], Any]:
        return partial(pack_to_score, self.packer)

    def predict_dataloader(self) -> WindowLoader:
        return self.loader(self._prompts, self.collate(), self.count)

    def _generate(self, split: Split, count: int) -> list[Preference]:
        return generate_preferences(split, count, self.seed)

    def _encode_sides(self, sides: Sequence[Example]) -> Iterator[Encoded]:
        return map(Encoded.untrained, encode_to_score(self.encoder, sides))

    def _assemble(self, split: Split, rows: Sequence[Sides]) -> Sequence[list[np.ndarray]]:
        return Mapped(_ids_of_sides, rows)

    def _encode_prompts(self) -> None:
        """Tokenise the texts that `predict` scores: both sides of each pair, or any rows for fine-tuning."""
        rows: list[list[Example]]
        if self._path_to_predict:
            rows = self._open(self._path_to_predict, read_to_score).read_all()
        else:
            rows = [[pair.chosen, pair.rejected] for pair in self.examples["test"]]
        if not rows:
            raise InputError(f"There is nothing to score. Pass a file to {setting('data.path')}.")
        self.to_predict = [text for row in rows for text in row]
        self._prompts = []
        for example, ids in zip(self.to_predict, encode_to_score(self.encoder, self.to_predict), strict=True):
            if len(ids) > self.max_length:
                raise self._too_long_error(example, len(ids), "shorten it")
            self._prompts.append([ids])


def _ids_of_sides(sides: Sides) -> list[np.ndarray]:
    return [side.ids for side in sides]
