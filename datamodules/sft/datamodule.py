"""The data module for supervised fine-tuning."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from operator import itemgetter
from typing import Any

from datamodules.errors import InputError, setting
from datamodules.fingerprints import digest_of
from datamodules.row_keys import RowText
from datamodules.sequences import Mapped
from datamodules.sft.builtin import generate_examples
from datamodules.splits import Split
from datamodules.text.batches import pack_texts
from datamodules.text.cache.sides import Sides
from datamodules.text.census import count_kept_row
from datamodules.text.datamodule import TextDataModule
from datamodules.text.encoding import Encoded, count_thoughts
from datamodules.text.example import Example
from datamodules.text.purposes import read_to_learn
from datamodules.text.row_text import read_row_text


class SFTDataModule(TextDataModule):
    """Conversations or text, with a loss on the replies.

    `TextDataModule` describes the arguments.
    """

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
                "row": _short_digest((row.ids.tolist(), row.trained.tolist())),
                "group": _short_digest(example.group or example.opening),
                "tokens": self.count(row),
            }
            for row, example in zip(self.encoded[split], self.kept_examples[split], strict=True)
        ]

    def _generate(self, split: Split, count: int) -> list[Example]:
        return generate_examples(split, count, self.seed)

    def _row_reader(self) -> Callable[..., Any]:
        return read_to_learn

    def _row_texts(self, example: Example) -> list[RowText]:
        return [read_row_text(example)]

    def _encode(self, examples: list[Example], counts: Counter[str]) -> list[Sides | None]:
        counts.update(count_thoughts(examples))
        rows: list[Sides | None] = []
        for example, whole in zip(examples, self.encoder.encode(examples), strict=True):
            if not len(whole.trained):
                raise InputError(f"{example.place}: there is no token to learn.")
            is_too_long = len(whole.ids) > self.max_length
            if is_too_long and self.too_long == "refuse":
                advice = f"pass {setting('data.too_long', 'truncate')} or drop"
                raise self._too_long_error(example, len(whole.ids), advice)
            row = whole.cut(self.max_length)
            if not len(row.trained) or (is_too_long and self.too_long == "drop"):
                rows.append(None)
                counts["dropped"] += 1
                continue
            rows.append((row,))
            count_kept_row(counts, example, len(row.ids), self.chat)
            counts["trained_tokens"] += len(row.trained)
            counts["truncated"] += is_too_long
            counts["empty_replies"] += example.has_empty_reply
        return rows

    def _assemble(self, split: Split, rows: Sequence[Sides]) -> Sequence[Encoded]:
        return Mapped(itemgetter(0), rows)


def _short_digest(value: object) -> str:
    return digest_of(value)[:16]
