"""The data module for a reward model."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from datamodules.batching import ChatFormat, WindowLoader
from datamodules.errors import InputError
from datamodules.overlap import RowText
from datamodules.reward.batches import encode_to_score, pack_to_score
from datamodules.reward.builtin import generate_preferences
from datamodules.sft.datamodule import Census, SFTDataModule
from datamodules.splits import Split
from datamodules.text import Example
from datamodules.text.pairs import Preference, read_preference, read_to_score
from datamodules.text.row_text import read_row_text


class PreferenceDataModule(SFTDataModule):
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

    @staticmethod
    def count(row: Any) -> int:
        return 1

    def predict_dataloader(self) -> WindowLoader:
        return self.loader(self._prompts, self.collate(), self.count)

    def _generate(self, split: Split, count: int) -> list[Preference]:
        return generate_preferences(split, count, self.seed)

    def _read(self, path: str | None) -> list[Preference]:
        return self._read_rows(path, read_preference)

    def _row_texts(self, pair: Preference) -> list[RowText]:
        return [read_row_text(pair.chosen), read_row_text(pair.rejected)]

    def _encode(self, split: Split) -> tuple[list[Any], Census]:
        pairs, kept, census = self.examples[split], [], Census()
        texts = encode_to_score(self.encoder, [side for pair in pairs for side in (pair.chosen, pair.rejected)])
        self.pairs[split], self.equal_sides[split] = [], 0
        for pair, chosen, rejected in zip(pairs, texts, texts, strict=True):
            if (length := max(len(chosen), len(rejected))) > self.max_length:
                if self.too_long == "refuse":
                    raise self._over_limit(pair.chosen, length, "pass --data.too_long drop")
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
        """What `predict` scores: pairs, or any rows for fine-tuning."""
        path = self.paths["test"] or self.paths["train"] or self.paths["val"]
        builtin = [] if path else [[each.chosen, each.rejected] for each in self.examples["test"]]
        rows: list[list[Example]] = self._read_rows(path, read_to_score) or builtin
        self.to_predict, self._prompts = [text for row in rows for text in row], []
        if not rows:
            raise InputError("There is nothing to score. Pass a file to --data.path.")
        for example, ids in zip(self.to_predict, encode_to_score(self.encoder, self.to_predict), strict=True):
            if len(ids) > self.max_length:
                raise self._over_limit(example, len(ids), "shorten it")
            self._prompts.append([ids])
