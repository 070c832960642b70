"""Batches in whole accumulation windows, dealt out over ranks."""

import math
import random
import signal
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, Generic, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

Example = TypeVar("Example")
Batch = TypeVar("Batch")


@dataclass
class Share(Generic[Batch]):
    """One rank's batch, as a part of a window: all that every rank sees between two optimiser steps."""

    batch: Batch
    window_count: int  # the loss's count over the whole window
    size: int  # the examples that count

    @property
    def filler(self) -> bool:
        """The window had run out: this batch only keeps the ranks in step, and weighs nothing."""
        return not self.size


@dataclass
class WindowLoader(Generic[Example, Batch]):
    """Which examples make a window depends only on the window's size, not on how ranks and accumulation divide it.

    Every example comes once per epoch. The order follows from the seed and the epoch alone, so resuming needs no more
    than a place in it, which holds for any other division of the same windows.

    Args:
        examples: The data.
        collate: Makes a batch of examples.
        count: What an example adds to the loss's count.
        batch_size: Examples per rank and batch.
        accumulation: Batches per rank and window.
        rank: This process.
        world_size: The number of processes.
        seed: Shuffles each epoch; None keeps the order.
        epoch: Tells the current epoch.
        draw: Varies an example each time that it comes up.
        workers: Processes that collate batches ahead.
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
    _place: tuple[int, int] = field(default=(0, 0), init=False)  # the epoch, and the whole windows given in it
    _resumed: bool = field(default=False, init=False)

    def __len__(self) -> int:
        return math.ceil(len(self.examples) / self.window_size) * self.accumulation

    def __iter__(self) -> Iterator[Share[Batch]]:
        epoch = self.epoch()
        first = self._place[1] if self._resumed and self._place[0] == epoch else 0
        self._resumed = False
        shares = DataLoader(
            _Collating(self.collate),
            batch_size=None,
            sampler=self._deal(epoch, first),
            num_workers=self.workers,
            worker_init_fn=_outlive_signals,
            generator=torch.Generator(),  # or it draws from the global one
        )
        for given, share in enumerate(shares, 1):
            self._place = (epoch, first + given // self.accumulation)
            yield share

    def state_dict(self) -> dict[str, Any]:
        return {"seed": self.seed, "epoch": self._place[0], "windows": self._place[1]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.seed, self._place, self._resumed = state["seed"], (state["epoch"], state["windows"]), True

    def windows(self, epoch: int) -> Iterator[list[Any]]:
        order = list(range(len(self.examples)))
        if self.seed is not None:
            random.Random(f"{self.seed}/{epoch}").shuffle(order)
        for start in range(0, len(order), self.window_size):
            members = order[start : start + self.window_size]
            yield [self.draw(self.examples[n], random.Random(f"{self.seed}/{epoch}/{n}")) for n in members]

    def _deal(self, epoch: int, first: int) -> Iterator[Share[list[Example]]]:
        for window in islice(self.windows(epoch), first, None):
            window_count = sum(map(self.count, window))
            for part in range(self.accumulation):
                start = (part * self.world_size + self.rank) * self.batch_size
                own = window[start : start + self.batch_size]
                yield Share(own or window[:1], window_count, len(own))

    @property
    def window_size(self) -> int:
        return self.batch_size * self.accumulation * self.world_size


@dataclass
class _Collating(Dataset):
    """Workers are sent each batch's examples, and so hold no copy of the data."""

    collate: Callable

    def __getitem__(self, share: Share) -> Share:
        return replace(share, batch=self.collate(share.batch))


def _outlive_signals(worker: int) -> None:
    """A scheduler, or Ctrl-C, signals all of a job's processes, and training still needs batches to end its step."""
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
