"""The base of the data modules that read preference pairs."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np

from datamodules.batching import ChatFormat
from datamodules.errors import InputError, setting
from datamodules.overlap import RowText
from datamodules.splits import Split
from datamodules.text import Example
from datamodules.text.census import Census
from datamodules.text.datamodule import TextDataModule
from datamodules.text.pairs import Preference, read_preference
from datamodules.text.row_text import read_row_text


class PairDataModule(TextDataModule):
    """Pairs of replies. The two sides of a pair share their prompt's computation.

    Args:
        chat: The model's chat format.
        source: With `auto`, a file's suffix tells its kind. Without a path, the data is `builtin`, which is synthetic.
        builtin_sizes: How many training, validation and test pairs to generate.
        too_long: What to do with a pair over `max_length`. Cutting it would remove what is preferred.
    """

    def __init__(
        self,
        chat: ChatFormat,
        source: Literal["auto", "builtin", "jsonl", "json", "csv", "parquet", "hub"] = "auto",
        builtin_sizes: tuple[int, int, int] = (512, 96, 96),
        too_long: Literal["drop", "refuse"] = "drop",
        **kwargs: Any,
    ) -> None:
        super().__init__(
            chat, source=source, builtin_sizes=builtin_sizes, too_long=too_long, train_on_prompts=False, **kwargs
        )
        self.pairs: dict[Split, list[Preference]] = {}  # those kept, in the loaders' order
        self.equal_sides: dict[Split, int] = {}  # pairs left out, since they prefer nothing

    @abstractmethod
    def _encode_sides(self, sides: Sequence[Example]) -> Iterator[tuple[np.ndarray, Any]]:
        """Yield each side's token ids, and what `collate` takes of it."""

    def row_counts(self, split: Split) -> dict[str, float]:
        """Return how many of a split's pairs were kept and left out, as results under `data/<split>/`."""
        census = self.census[split]
        counts = {"rows": census.rows, "dropped": census.dropped, "equal_sides": self.equal_sides[split]}
        return {f"data/{split}/{name}": count for name, count in counts.items()}

    def _read(self, path: str | None) -> list[Preference]:
        return self._read_rows(path, read_preference)

    def _row_texts(self, pair: Preference) -> list[RowText]:
        return [read_row_text(pair.chosen), read_row_text(pair.rejected)]

    def _encode(self, split: Split) -> tuple[list[Any], Census]:
        pairs = self.examples[split]
        sides = self._encode_sides([side for pair in pairs for side in (pair.chosen, pair.rejected)])
        kept = []
        kept_pairs = []
        equal_sides = 0
        census = Census()
        for pair in pairs:
            chosen_ids, chosen = next(sides)
            rejected_ids, rejected = next(sides)
            length = max(len(chosen_ids), len(rejected_ids))
            if length > self.max_length:
                if self.too_long == "refuse":
                    raise self._too_long_error(pair.chosen, length, f"pass {setting('data.too_long', 'drop')}")
                census.dropped += 1
            elif np.array_equal(chosen_ids, rejected_ids):
                equal_sides += 1
            else:
                kept.append((chosen, rejected))
                kept_pairs.append(pair)
                census.add(pair.chosen, len(chosen_ids) + len(rejected_ids), self.chat)
        if equal_sides == len(pairs):
            raise InputError(f"In all {len(pairs)} {split} pairs, chosen and rejected are the same.")
        self.pairs = self.pairs | {split: kept_pairs}  # new ones, since `validating_on` makes a shallow copy
        self.equal_sides = self.equal_sides | {split: equal_sides}
        return kept, census
