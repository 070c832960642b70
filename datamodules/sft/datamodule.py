"""The data module for supervised fine-tuning."""

from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import partial
from hashlib import sha256
from types import MappingProxyType
from typing import Any

from datamodules.errors import InputError, setting
from datamodules.overlap import RowText
from datamodules.sft.builtin import generate_examples
from datamodules.splits import Split
from datamodules.text.batches import pack_texts
from datamodules.text.census import Census
from datamodules.text.datamodule import TextDataModule
from datamodules.text.encoding import Encoded
from datamodules.text.example import Example
from datamodules.text.purposes import read_to_learn
from datamodules.text.row_text import read_row_text


class SFTDataModule(TextDataModule):
    """Conversations or text, with a loss on the replies.

    `TextDataModule` describes the arguments.
    """

    _groups: Mapping[Split, list[str]] = MappingProxyType({})  # of each row in `encoded`

    def collate(self) -> Callable[[list[Any]], Any]:
        return partial(pack_texts, self.packer)

    @staticmethod
    def count(row: Any) -> int:
        """Return the number of a row's tokens that are trained, since the loss is per token."""
        return len(row.trained)

    def pick_samples(self, count: int) -> list[Example]:
        """Return the first held-out rows that have a prompt and room for a reply."""
        held_out = self.examples["test"] or self.examples["val"]
        candidates = [example for example in held_out[: 10 * count] if example.prompt]
        prompts = zip(candidates, self.encoder.encode_prompts(candidates), strict=True)
        return [example for example, ids in prompts if len(ids) < self.max_length][:count]

    def row_counts(self) -> dict[str, float]:
        """Return each split's census as results, under `data/<split>/`."""
        results: dict[str, float] = {}
        for split, census in self.census.items():
            results |= {f"data/{split}/{name}": count for name, count in asdict(census).items()}
        return results

    def identify_rows(self, split: Split) -> list[dict[str, Any]]:
        """Return each row's digest, which is the same for the same trained tokens, its group's, and its `tokens`."""
        return [
            {
                "row": _digest((row.ids.tolist(), row.trained.tolist())),
                "group": _digest(group),
                "tokens": self.count(row),
            }
            for row, group in zip(self.encoded[split], self._groups[split], strict=True)
        ]

    def _generate(self, split: Split, count: int) -> list[Example]:
        return generate_examples(split, count, self.seed)

    def _read(self, path: str | None) -> list[Example]:
        return self._read_rows(path, read_to_learn)

    def _row_texts(self, example: Example) -> list[RowText]:
        return [read_row_text(example)]

    def _encode(self, split: Split) -> tuple[list[Encoded], Census]:
        examples = self.examples[split]
        if split == "train":
            self.encoder.expect_replies_like(examples)
        kept = []
        groups = []
        census = Census()
        for example, whole in zip(examples, self.encoder.encode(examples), strict=True):
            if not len(whole.trained):
                raise InputError(f"{example.place}: there is no token to learn.")
            is_too_long = len(whole.ids) > self.max_length
            if is_too_long and self.too_long == "refuse":
                advice = f"pass {setting('data.too_long', 'truncate')} or drop"
                raise self._too_long_error(example, len(whole.ids), advice)
            row = whole.cut(self.max_length)
            if not len(row.trained) or (is_too_long and self.too_long == "drop"):
                census.dropped += 1
                continue
            kept.append(row)
            groups.append(example.group or example.opening)
            census.add(example, len(row.ids), self.chat)
            census.trained_tokens += len(row.trained)
            census.truncated += is_too_long
            census.empty_replies += example.has_empty_reply
        self._groups = {**self._groups, split: groups}  # a new one, since `validating_on` makes a shallow copy
        return kept, census


def _digest(value: object) -> str:
    return sha256(repr(value).encode()).hexdigest()[:16]
