"""Batches in whole accumulation windows, dealt out over ranks."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

Example = TypeVar("Example")
Batch = TypeVar("Batch")


@dataclass
class Share(Generic[Batch]):
    """One rank's batch, as a part of a window: all that every rank sees between two optimiser steps."""

    batch: Batch
    window_count: int  # the loss's count over the whole window
    filler: bool  # the window had run out: this batch only keeps the ranks in step, and weighs nothing


@dataclass
class WindowLoader(Generic[Example, Batch]):
    """Which examples make a window depends only on the window's size, not on how ranks and accumulation divide it.

    Every example comes once per epoch. The order follows from the seed and the epoch alone, so resuming needs no more
    than a place in it.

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
    _place: tuple[int, int] = field(default=(0, 0), init=False)  # the epoch, and the batches given in it
    _resumed: bool = field(default=False, init=False)

    def __len__(self) -> int:
        return math.ceil(len(self.examples) / self._window_size) * self.accumulation

    def __iter__(self) -> Iterator[Share[Batch]]:
        epoch = self.epoch()
        first = self._place[1] if self._resumed and self._place[0] == epoch else 0
        self._resumed = False
        order = list(range(len(self.examples)))
        if self.seed is not None:
            random.Random(f"{self.seed}/{epoch}").shuffle(order)
        for number in range(first, len(self)):
            step, part = divmod(number, self.accumulation)
            if part == 0 or number == first:
                members = order[step * self._window_size : (step + 1) * self._window_size]
                window = [self.draw(self.examples[n], random.Random(f"{self.seed}/{epoch}/{n}")) for n in members]
                window_count = sum(map(self.count, window))
            start = (part * self.world_size + self.rank) * self.batch_size
            own = window[start : start + self.batch_size]
            self._place = (epoch, number + 1)
            yield Share(self.collate(own or window[:1]), window_count, filler=not own)

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self._place[0], "batches": self._place[1]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._place, self._resumed = (state["epoch"], state["batches"]), True

    @property
    def _window_size(self) -> int:
        return self.batch_size * self.accumulation * self.world_size
