"""Rounds of prompts: the policy replies to all of one, and then trains on those replies for several steps."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, count, islice
from typing import Any, NamedTuple

from datamodules.batching import WindowLoader
from datamodules.text import Example


@dataclass(frozen=True)
class Prompt:
    """A tokenised prompt, with the row that it came from."""

    number: int  # in its split
    example: Example
    columns: dict[str, Any]  # the whole row without its nulls, for a reward function
    ids: list[int]
    limit: int  # how many tokens a reply may have
    column_names: frozenset[str] = frozenset()  # of all the data's rows, and so also of this row's nulls
    repeat: int = 0  # which of several replies to it is asked for

    @property
    def name(self) -> str:
        """What tells this request for a reply from all others of its round."""
        return f"{self.number}/{self.repeat}" if self.repeat else str(self.number)


class Round:
    """The prompts whose replies are sampled together. All ranks have the same.

    It is no dataclass, so that Lightning does not search each prompt for tensors.

    Args:
        name: With a prompt's name, this seeds the reply to it.
        prompts: What to reply to.
    """

    def __init__(self, name: str, prompts: list[Prompt]) -> None:
        self.name = name
        self.prompts = prompts

    def repeated(self, times: int) -> "Round":
        """Return a round that has each prompt so many times in a row, each time for a reply of its own."""
        return Round(self.name, [replace(prompt, repeat=repeat) for prompt in self.prompts for repeat in range(times)])


class Minibatch(NamedTuple):
    """The part of a round that one optimiser step trains on, as indices into the round's prompts."""

    round: Round
    indices: list[int]  # over all ranks and accumulation steps
    local_indices: list[int]  # those in this rank's present micro-batch


@dataclass
class RoundLoader(WindowLoader):
    """Joins `minibatches` global batches into a round, and goes through each round `passes` times, in a new order."""

    minibatches: int = 1
    passes: int = 1

    def __len__(self) -> int:
        return super().__len__() * self.passes

    def global_batches(self, epoch: int) -> Iterator[Sequence[Minibatch]]:
        """Yield each minibatch with an entry for each prompt, so that the loader can deal it out over the ranks."""
        for current in self._rounds(epoch):
            rng = random.Random(current.name)
            size = len(current.prompts)
            for _ in range(self.passes):
                order = rng.sample(range(size), size)
                for start in range(0, size, self.global_batch_size):
                    indices = order[start : start + self.global_batch_size]
                    yield [Minibatch(current, indices, [index]) for index in indices]

    def _rounds(self, epoch: int) -> Iterator[Round]:
        global_batches = super().global_batches(epoch)
        for number in count(1):
            prompts = list(chain.from_iterable(islice(global_batches, self.minibatches)))
            if not prompts:
                return
            yield Round(f"{self.seed}/{epoch}/{number}", prompts)


def collate_minibatch(entries: list[Minibatch]) -> Minibatch:
    """Join the entries that the loader has dealt to one micro-batch."""
    return entries[0]._replace(local_indices=[index for entry in entries for index in entry.local_indices])
