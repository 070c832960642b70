"""The data module for PPO."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from datamodules.batching import ChatFormat, Packer, WindowLoader
from datamodules.errors import require_at_least, setting
from datamodules.fingerprints import digest_of
from datamodules.ppo.builtin import generate_prompts
from datamodules.ppo.rounds import Prompt, Round, RoundLoader, collate_minibatch
from datamodules.row_keys import RowText
from datamodules.sequences import Mapped
from datamodules.splits import Split
from datamodules.text import Example
from datamodules.text.cache.corpus import Corpus
from datamodules.text.cache.sides import Sides
from datamodules.text.census import count_kept_row
from datamodules.text.datamodule import TextDataModule
from datamodules.text.encoding import Encoded
from datamodules.text.formats import read_cells
from datamodules.text.purposes import Skipped, read_prompt
from datamodules.text.reading import ExampleFile
from datamodules.text.row_text import read_row_text


class PromptDataModule(TextDataModule):
    """The prompts of rows for fine-tuning, or of preference pairs. Their replies are not used.

    Args:
        chat: The model's chat format.
        minibatches: How many optimiser steps' prompts are sampled at once, as one round.
        ppo_epochs: How many times to train on a round's replies.
        rollout_batch_size: Replies that a device samples at once.
        builtin_sizes: How many training, validation and test prompts to generate.
        max_new_tokens: Where to cut a reply.
        too_long: What to do with a prompt of `max_length` tokens or more.
        max_row_tokens: Where a tree continues in a new row. Each new token attends over its whole row.
    """

    builtin_description = "synthetic built-in prompts"

    def __init__(
        self,
        chat: ChatFormat,
        minibatches: int = 4,
        ppo_epochs: int = 2,
        rollout_batch_size: int = 32,
        builtin_sizes: tuple[int, int, int] = (320, 64, 32),
        max_new_tokens: int = 32,
        too_long: Literal["drop", "refuse"] = "drop",
        max_row_tokens: int = 512,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            chat,
            builtin_sizes=builtin_sizes,
            max_new_tokens=max_new_tokens,
            too_long=too_long,
            max_row_tokens=max_row_tokens,
            train_on_prompts=False,
            **kwargs,
        )
        require_at_least(
            1, "data", minibatches=minibatches, ppo_epochs=ppo_epochs, rollout_batch_size=rollout_batch_size
        )
        self.minibatches = minibatches
        self.ppo_epochs = ppo_epochs
        self.rollout_batch_size = rollout_batch_size
        self._cells_by_place: dict[str, dict[str, Any]] = {}

    @property
    def prompt_packer(self) -> Packer:
        """The packer that lays prompts out for sampling."""
        return self.packer

    def collate(self) -> Callable[[list[Prompt]], Round]:
        """Return what makes a round of held-out prompts. Its fixed name seeds their replies alike each time."""
        return partial(Round, f"{self.seed}/held out")

    def train_dataloader(self) -> WindowLoader:
        return self.training_loader(
            self.encoded["train"],
            collate_minibatch,
            self.count,
            kind=RoundLoader,
            minibatches=self.minibatches,
            passes=self.ppo_epochs,
        )

    def val_dataloader(self) -> WindowLoader:
        return self._held_out_loader(self.encoded.get("val", []))

    def test_dataloader(self) -> WindowLoader:
        return self._held_out_loader(self.encoded["test"])

    def row_counts(self) -> dict[str, float]:
        """Return how many prompts of each split were kept and dropped, as results under `data/<split>/`."""
        results: dict[str, float] = {}
        for split, census in self.census.items():
            results[f"data/{split}/rows"] = census.rows
            results[f"data/{split}/dropped"] = census.dropped
        return results

    def _held_out_loader(self, prompts: Sequence[Prompt]) -> WindowLoader:
        """Return a loader that gives every rank the same rounds, since sampling divides a round among them itself."""
        return WindowLoader(prompts, self.collate(), self.count, self.rollout_batch_size * self.world_size)

    def _generate(self, split: Split, count: int) -> list[Any]:
        return generate_prompts(split, count, self.seed)

    def _row_reader(self) -> Callable[..., Any]:
        return self._read_row

    def _read(self, file: ExampleFile) -> Corpus:
        """Hold a file's rows in memory, since a reward function may take any cell, of any type."""
        file = replace(file, unused_note="A reward function can still take them by name.", every_column=True)
        return Corpus.in_memory(file.read_all(), self._row_texts, digest_of(file.identity))

    def _row_texts(self, example: Example) -> list[RowText]:
        return [replace(read_row_text(example), reply=None)]

    def _read_row(self, place: str, row: Any, only: str | None) -> Example | Skipped:
        """Read a row's prompt, and keep all its cells for the reward function."""
        cells = read_cells(place, row)
        example = read_prompt(place, row, only)
        if not isinstance(example, Skipped):
            self._cells_by_place[example.place] = cells
        return example

    def _encode(self, examples: list[Example], counts: Counter[str]) -> list[Sides | None]:
        rows: list[Sides | None] = []
        for example, ids in zip(examples, self.encoder.encode_prompts(examples), strict=True):
            if len(ids) < self.max_length:
                rows.append((Encoded.untrained(ids),))
                count_kept_row(counts, example, len(ids), self.chat)
            elif self.too_long == "refuse":
                raise self._too_long_error(example, len(ids) + 1, f"pass {setting('data.too_long', 'drop')}")
            else:
                rows.append(None)
                counts["dropped"] += 1
        return rows

    def _assemble(self, split: Split, rows: Sequence[Sides]) -> Sequence[Prompt]:
        column_names = frozenset(name for cells in self._cells_by_place.values() for name in cells)
        return Mapped(partial(self._make_prompt, rows, self.kept_examples[split], column_names), range(len(rows)))

    def _make_prompt(
        self, rows: Sequence[Sides], examples: Sequence[Example], column_names: frozenset[str], number: int
    ) -> Prompt:
        example = examples[number]
        ids = rows[number][0].ids.tolist()
        cells = self._cells_by_place.get(example.place, {})
        return Prompt(number, example, cells, ids, self._reply_limit(ids), column_names)
