"""The base of the data modules that read preference pairs."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import numpy as np

from datamodules.batching import ChatFormat
from datamodules.errors import InputError, setting
from datamodules.row_keys import RowText
from datamodules.splits import Split
from datamodules.text import Example
from datamodules.text.cache.sides import Sides
from datamodules.text.cache.tokens import TokenisedRows
from datamodules.text.census import count_kept_row
from datamodules.text.datamodule import TextDataModule
from datamodules.text.encoding import Encoded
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

    @abstractmethod
    def _encode_sides(self, sides: Sequence[Example]) -> Iterator[Encoded]:
        """Tokenise the sides of some pairs, which take turns, the chosen one first."""

    @property
    def pairs(self) -> dict[Split, Sequence[Preference]]:
        """The pairs that were kept, in the loaders' order."""
        return self.kept_examples

    @property
    def equal_sides(self) -> dict[Split, int]:
        """How many pairs were left out, since they prefer nothing."""
        return {split: rows.counts["equal_sides"] for split, rows in self._tokenised.items()}

    def row_counts(self, split: Split) -> dict[str, float]:
        """Return how many of a split's pairs were kept and left out, as results under `data/<split>/`."""
        census = self.census[split]
        counts = {"rows": census.rows, "dropped": census.dropped, "equal_sides": self.equal_sides[split]}
        return {f"data/{split}/{name}": count for name, count in counts.items()}

    def _row_reader(self) -> Callable[..., Any]:
        return read_preference

    def _row_texts(self, pair: Preference) -> list[RowText]:
        return [read_row_text(pair.chosen), read_row_text(pair.rejected)]

    def _encode(self, examples: list[Preference], counts: Counter[str]) -> list[Sides | None]:
        sides = self._encode_sides([side for pair in examples for side in (pair.chosen, pair.rejected)])
        rows: list[Sides | None] = []
        for pair in examples:
            chosen = next(sides)
            rejected = next(sides)
            length = max(len(chosen.ids), len(rejected.ids))
            if length > self.max_length:
                if self.too_long == "refuse":
                    raise self._too_long_error(pair.chosen, length, f"pass {setting('data.too_long', 'drop')}")
                rows.append(None)
                counts["dropped"] += 1
            elif np.array_equal(chosen.ids, rejected.ids):
                rows.append(None)
                counts["equal_sides"] += 1
            else:
                rows.append((chosen, rejected))
                count_kept_row(counts, pair.chosen, len(chosen.ids) + len(rejected.ids), self.chat)
        return rows

    def _tokenise(self, split: Split) -> TokenisedRows:
        rows = super()._tokenise(split)
        if rows.counts["equal_sides"] == len(self.examples[split]):
            raise InputError(f"In all {len(self.examples[split])} {split} pairs, chosen and rejected are the same.")
        return rows
