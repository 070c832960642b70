"""What every data module shares: loaders that know their rank, their window and their epoch."""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from lightning import LightningDataModule

from datamodules.batching.loader import WindowLoader
from datamodules.errors import require_at_least
from datamodules.holdout import HELD_OUT, TrainingHistory
from datamodules.probing import ProbeSet
from datamodules.records import Files
from datamodules.splits import Split, SplitVersion


class WindowDataModule(LightningDataModule, ABC):
    probing_hint = "Use data with labels"  # for when `probe_set` has none

    def __init__(
        self, batch_size: int, num_workers: int, split_version: SplitVersion = 2, score_trained: bool = False
    ) -> None:
        super().__init__()
        require_at_least(1, "data", batch_size=batch_size)
        require_at_least(0, "data", num_workers=num_workers)
        self.batch_size, self.num_workers = batch_size, num_workers
        self.split_version, self.score_trained = split_version, score_trained
        self.files = Files()
        self.fitting = False  # whether the data is set up for training
        self.history = TrainingHistory()  # set it before the data is read, to score none of what it holds
        self._shuffle_seed = torch.initial_seed()

    @abstractmethod
    def has_split(self, split: Split) -> bool: ...

    @abstractmethod
    def digests(self) -> dict[str, str]:
        """The SHA-256 of each file read, or of each generated split."""

    @abstractmethod
    def loss_examples(self) -> tuple[Sequence, Callable]:
        """The validation examples, or with none the training ones, and what makes of some a batch for the loss."""

    def training_fingerprints(self) -> frozenset[int]:
        """What training on this data adds to a model's history."""
        return frozenset()

    def seen_counts(self) -> dict[Split, int]:
        """For each held-out split, how many of its rows were found to have been trained on."""
        return {}

    @property
    def splits_with_trained_rows(self) -> tuple[Split, ...]:
        """The held-out splits from which trained rows are not left out.

        A run of split version 1 compared its validations on all rows, and must go on so to stop at the same step.
        """
        if self.score_trained:
            return HELD_OUT
        return ("val",) if self.split_version == 1 and self.fitting else ()

    def loss_batches(self, count: int, size: int) -> list[Any]:
        """Batches that depend on neither the ranks nor the order of a file, which may be sorted by kind."""
        examples, collate = self.loss_examples()
        drawn = random.Random(0).sample(list(examples), len(examples))[: count * size]
        return [collate(drawn[start : start + size]) for start in range(0, len(drawn), size)]

    def probe_set(self) -> ProbeSet | None:
        """What `LayerProbes` should probe, if anything."""
        return None

    @property
    def world_size(self) -> int:
        return self.trainer.world_size if self.trainer else 1

    def loader(
        self, examples: Sequence, collate: Callable, count: Callable, kind: type = WindowLoader, **options: Any
    ) -> WindowLoader:
        """In order, as evaluation wants. Workers need a `collate` that can be pickled."""
        rank = self.trainer.global_rank if self.trainer else 0
        return kind(
            examples,
            collate,
            count,
            self.batch_size,
            rank=rank,
            world_size=self.world_size,
            workers=self.num_workers,
            **options,
        )

    def training_loader(self, examples: Sequence, collate: Callable, count: Callable, **options: Any) -> WindowLoader:
        trainer = self.trainer
        if trainer is None:
            return self.loader(examples, collate, count, seed=self._shuffle_seed, **options)
        return self.loader(
            examples,
            collate,
            count,
            accumulation=trainer.accumulate_grad_batches,
            seed=trainer.strategy.broadcast(self._shuffle_seed),  # unseeded ranks would each have their own
            epoch=lambda: trainer.current_epoch,
            **options,
        )
