"""The base class of data modules, whose loaders know their rank, their global batch size and their epoch."""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from lightning import LightningDataModule

from datamodules.batching.loader import WindowLoader
from datamodules.errors import InputError, require_at_least, setting
from datamodules.fingerprints import Fingerprints
from datamodules.holdout import HELD_OUT, TrainingHistory
from datamodules.probing import ProbeSet
from datamodules.progress import StageProgress, no_progress
from datamodules.records import Files
from datamodules.splits import Split, SplitVersion


class WindowDataModule(LightningDataModule, ABC):
    """The base class of data modules. Its loaders yield whole global batches, as micro-batches.

    A subclass reads its data in `setup`, and builds Lightning's loaders with `training_loader` and `loader`.

    Args:
        batch_size: Examples per micro-batch, that is, per device and forward pass.
        num_workers: The number of processes that collate micro-batches ahead.
        split_version: The rule by which held-out splits are drawn. Version 1 reproduces the splits of older runs.
        score_trained: Score held-out rows even if the model was trained on them.

    Attributes:
        files: The record of the files that were read.
        fitting: Whether the data is set up for training.
        history: What the model was trained on. Set it before the data is read, so that none of that is scored.
        progress: Is told how far reading and tokenising have come.
    """

    def __init__(
        self, batch_size: int, num_workers: int, split_version: SplitVersion = 2, score_trained: bool = False
    ) -> None:
        super().__init__()
        require_at_least(1, "data", batch_size=batch_size)
        require_at_least(0, "data", num_workers=num_workers)
        self.batch_size = batch_size
        self.num_workers = num_workers
        self.split_version = split_version
        self.score_trained = score_trained
        self.files = Files()
        self.fitting = False
        self.history = TrainingHistory()
        self.progress: StageProgress = no_progress
        self._shuffle_seed = torch.initial_seed()

    @abstractmethod
    def has_split(self, split: Split) -> bool:
        """Return whether the data has any example in this split."""

    @abstractmethod
    def digests(self) -> dict[str, str]:
        """Return the SHA-256 of each file read, or of each generated split."""

    @abstractmethod
    def loss_examples(self) -> tuple[Sequence, Callable]:
        """Return the examples on which instruments measure the loss, and the function that collates them.

        These are the validation examples, or the training examples if there are none.
        """

    def training_fingerprints(self) -> Fingerprints:
        """Return the fingerprints that training on this data adds to a model's history."""
        return Fingerprints()

    def seen_counts(self) -> dict[Split, int]:
        """Return, for each held-out split, how many of its rows were found to have been trained on."""
        return {}

    @property
    def splits_with_trained_rows(self) -> tuple[Split, ...]:
        """The held-out splits that keep their rows even if the model was trained on them.

        A run of split version 1 compared its validations on all rows, and must keep doing so to stop at the same step.
        """
        if self.score_trained:
            return HELD_OUT
        if self.split_version == 1 and self.fitting:
            return ("val",)
        return ()

    def loss_batches(self, count: int, size: int) -> list[Any]:
        """Return up to `count` batches of `size` examples, sampled from `loss_examples` with a fixed seed.

        So they are the same on any number of ranks, and are not just the start of a file, which may be sorted by kind.
        """
        examples, collate = self.loss_examples()
        order = random.Random(0).sample(range(len(examples)), len(examples))
        sample = [examples[index] for index in order[: count * size]]
        return [collate(sample[start : start + size]) for start in range(0, len(sample), size)]

    def validating_on(self, path: str) -> "WindowDataModule":
        """Return a data module of the same settings, whose validation split is all of another file."""
        raise InputError(f"This recipe cannot read a second data set. Drop {setting('curvature.reference_path')}.")

    def probe_set(self) -> ProbeSet | None:
        """Return the labelled examples for `LayerProbes`, or None if the data has no labels."""
        return None

    @property
    def probing_hint(self) -> str:
        """What to advise a user who asks for probes when `probe_set` returns None."""
        return "Use data with labels"

    @property
    def world_size(self) -> int:
        return self.trainer.world_size if self.trainer else 1

    def loader(
        self, examples: Sequence, collate: Callable, count: Callable, kind: type = WindowLoader, **options: Any
    ) -> WindowLoader:
        """Build this rank's loader. By default it keeps the examples in order, as evaluation needs.

        Args:
            examples: The data.
            collate: Turns a list of examples into a batch. With workers, it must be picklable.
            count: Returns what an example adds to the loss's count.
            kind: The loader's class.
            options: Further arguments for that class.
        """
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
        """Build a loader that shuffles each epoch, and follows the trainer's gradient accumulation."""
        trainer = self.trainer
        if trainer is None:
            return self.loader(examples, collate, count, seed=self._shuffle_seed, **options)
        return self.loader(
            examples,
            collate,
            count,
            accumulation=trainer.accumulate_grad_batches,
            seed=trainer.strategy.broadcast(self._shuffle_seed),  # in an unseeded run, the ranks' seeds differ
            epoch=lambda: trainer.current_epoch,
            **options,
        )
