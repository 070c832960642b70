"""The data module for a reward model."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from datamodules.batching import ChatFormat, WindowLoader
from datamodules.errors import InputError, setting
from datamodules.overlap import RowText
from datamodules.reward.batches import encode_to_score, pack_to_score
from datamodules.reward.builtin import generate_preferences
from datamodules.splits import Split
from datamodules.text import Example
from datamodules.text.census import Census
from datamodules.text.datamodule import TextDataModule
from datamodules.text.pairs import Preference, read_preference, read_to_score
from datamodules.text.row_text import read_row_text


class PreferenceDataModule(TextDataModule):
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
            chat,
            source=source,
            builtin_sizes=builtin_sizes,
            too_long=too_long,
            train_on_prompts=False,
            max_new_tokens=1,
            **kwargs,
        )
        self.pairs: dict[Split, list[Preference]] = {}  # those kept, in the loaders' order
        self.equal_sides: dict[Split, int] = {}  # pairs left out, since they prefer nothing

    def collate(self) -> Callable[[list[Any]], Any]:
        return partial(pack_to_score, self.packer)

    def predict_dataloader(self) -> WindowLoader:
        return self.loader(self._prompts, self.collate(), self.count)

    def row_counts(self, split: Split) -> dict[str, float]:
        """Return how many of a split's pairs were kept and left out, as results under `data/<split>/`."""
        census = self.census[split]
        counts = {"rows": census.rows, "dropped": census.dropped, "equal_sides": self.equal_sides[split]}
        return {f"data/{split}/{name}": count for name, count in counts.items()}

    def _generate(self, split: Split, count: int) -> list[Preference]:
        return generate_preferences(split, count, self.seed)

    def _read(self, path: str | None) -> list[Preference]:
        return self._read_rows(path, read_preference)

    def _row_texts(self, pair: Preference) -> list[RowText]:
        return [read_row_text(pair.chosen), read_row_text(pair.rejected)]

    def _encode(self, split: Split) -> tuple[list[Any], Census]:
        pairs = self.examples[split]
        texts = encode_to_score(self.encoder, [side for pair in pairs for side in (pair.chosen, pair.rejected)])
        kept = []
        census = Census()
        self.pairs[split] = []
        self.equal_sides[split] = 0
        for pair in pairs:
            chosen = next(texts)
            rejected = next(texts)
            length = max(len(chosen), len(rejected))
            if length > self.max_length:
                if self.too_long == "refuse":
                    raise self._too_long_error(pair.chosen, length, f"pass {setting('data.too_long', 'drop')}")
                census.dropped += 1
            elif chosen.tolist() == rejected.tolist():
                self.equal_sides[split] += 1
            else:
                kept.append((chosen, rejected))
                self.pairs[split].append(pair)
                census.add(pair.chosen, len(chosen) + len(rejected), self.chat)
        if self.equal_sides[split] == len(pairs):
            raise InputError(f"In all {len(pairs)} {split} pairs, chosen and rejected are the same.")
        return kept, census

    def _encode_prompts(self) -> None:
        """Tokenise the texts that `predict` scores: both sides of each pair, or any rows for fine-tuning."""
        rows: list[list[Example]]
        if self._path_to_predict:
            rows = self._read_rows(self._path_to_predict, read_to_score)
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
