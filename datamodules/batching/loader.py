"""A loader that yields whole global batches, divided into micro-batches over ranks and accumulation steps."""

import math
import random
import signal
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, Generic, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from datamodules.sequences import Mapped

Example = TypeVar("Example")
Batch = TypeVar("Batch")


@dataclass
class Share(Generic[Batch]):
    """A micro-batch: what one rank computes in one forward pass.

    It is part of a global batch, which is all that every rank sees between two optimiser steps.

    Attributes:
        batch: The collated examples.
        global_count: The loss's count, such as the number of trained tokens, over the whole global batch.
        size: The number of examples that count towards the loss.
    """

    batch: Batch
    global_count: int
    size: int

    @property
    def filler(self) -> bool:
        """Whether the global batch had run out, so that this micro-batch only keeps the ranks in step, at no weight."""
        return not self.size


@dataclass
class WindowLoader(Generic[Example, Batch]):
    """Yields one rank's micro-batches, each with the loss's count over its global batch.

    Which examples make a global batch depends only on its size, not on how ranks and gradient accumulation divide it.
    Every example comes once per epoch, and a short last global batch is completed with fillers. The order follows from
    the seed and the epoch alone. So resuming needs only a position in that order, and works for any other division of
    the same global batches.

    Args:
        examples: The data.
        collate: Turns a list of examples into a batch.
        count: Returns what an example adds to the loss's count, such as its number of trained tokens.
        batch_size: Examples per micro-batch.
        accumulation: Micro-batches per rank and global batch.
        rank: The rank of this process.
        world_size: The number of processes.
        seed: The seed for shuffling each epoch. None keeps the order.
        epoch: Returns the current epoch.
        draw: Returns a random variant of an example each time that it comes up, for data augmentation.
        workers: The number of processes that collate micro-batches ahead.
    """

    examples: Sequence[Example]
    collate: Callable[[list[Example]], Batch]
    count: Callable[[Example], int]
    batch_size: int
    accumulation: int = 1
    rank: int = 0
    world_size: int = 1
    seed: int | None = None
    epoch: Callable[[], int] = lambda: 0
    draw: Callable[[Example, random.Random], Example] = lambda example, _: example
    workers: int = 0
    _last_epoch: int = field(default=0, init=False)  # the epoch of the last micro-batch yielded
    _global_batches_done: int = field(default=0, init=False)  # how many were yielded whole in that epoch
    _resumed: bool = field(default=False, init=False)

    @property
    def global_batch_size(self) -> int:
        """The number of examples in a full global batch."""
        return self.batch_size * self.accumulation * self.world_size

    def __len__(self) -> int:
        """Return the number of micro-batches that each rank gets in an epoch."""
        return math.ceil(len(self.examples) / self.global_batch_size) * self.accumulation

    def __iter__(self) -> Iterator[Share[Batch]]:
        epoch = self.epoch()
        resumes_this_epoch = self._resumed and self._last_epoch == epoch
        skipped = self._global_batches_done if resumes_this_epoch else 0
        self._resumed = False
        micro_batches = DataLoader(
            _CollatingDataset(self.collate),
            batch_size=None,
            sampler=self._uncollated_micro_batches(epoch, skipped),
            num_workers=self.workers,
            worker_init_fn=_ignore_stop_signals,
            generator=torch.Generator(),  # without one, it would draw from the global generator
        )
        for yielded, micro_batch in enumerate(micro_batches, 1):
            self._last_epoch = epoch
            self._global_batches_done = skipped + yielded // self.accumulation
            yield micro_batch

    def state_dict(self) -> dict[str, Any]:
        """Return the position in the data, for a checkpoint."""
        return {"seed": self.seed, "epoch": self._last_epoch, "windows": self._global_batches_done}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next iteration start at a checkpoint's position, if it is still in that epoch."""
        self.seed = state["seed"]
        self._last_epoch = state["epoch"]
        self._global_batches_done = state["windows"]
        self._resumed = True

    def global_batches(self, epoch: int) -> Iterator[Sequence[Any]]:
        """Yield the examples of each global batch of an epoch. They are the same on all ranks.

        They are fetched only when they are read, so a resumed run passes over its finished steps at no cost.
        """

        def fetch(index: int) -> Example:
            return self.draw(self.examples[index], random.Random(f"{self.seed}/{epoch}/{index}"))

        order = array("q", range(len(self.examples)))
        if self.seed is not None:
            random.Random(f"{self.seed}/{epoch}").shuffle(order)
        for start in range(0, len(order), self.global_batch_size):
            yield Mapped(fetch, order[start : start + self.global_batch_size])

    def _uncollated_micro_batches(self, epoch: int, skipped: int) -> Iterator[Share[list[Example]]]:
        """Yield this rank's part of each global batch after the first `skipped`, as lists of examples."""
        for global_batch in map(list, islice(self.global_batches(epoch), skipped, None)):
            global_count = sum(map(self.count, global_batch))
            for accumulation_step in range(self.accumulation):
                start = (accumulation_step * self.world_size + self.rank) * self.batch_size
                examples = global_batch[start : start + self.batch_size]
                if examples:
                    yield Share(examples, global_count, size=len(examples))
                else:  # a filler, which needs some example to run on
                    yield Share(global_batch[:1], global_count, size=0)


@dataclass
class _CollatingDataset(Dataset):
    """Collates the micro-batch that it is indexed with. Workers are sent the examples, so hold no copy of the data."""

    collate: Callable

    def __getitem__(self, micro_batch: Share) -> Share:
        return replace(micro_batch, batch=self.collate(micro_batch.batch))


def _ignore_stop_signals(worker_id: int) -> None:
    """Keep a worker alive through SIGTERM and SIGINT.

    A scheduler, or Ctrl-C, signals all of a job's processes, and training still needs batches to end its step.
    """
    for stop_signal in (signal.SIGTERM, signal.SIGINT):
        signal.signal(stop_signal, signal.SIG_IGN)
