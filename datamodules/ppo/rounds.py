"""Rounds of prompts: the policy replies to all of one, and then trains on those replies for several steps."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from datamodules.batching import WindowLoader
from datamodules.text import Example


@dataclass(frozen=True)
class Prompt:
    number: int  # in its split
    example: Example
    columns: dict[str, Any]  # the whole row, for a reward function
    ids: list[int]
    limit: int  # how many tokens a reply may have


class Round:
    """The same on all ranks. No dataclass, so that Lightning does not search each prompt for tensors.

    Args:
        name: With a prompt's number, this seeds the reply to it.
        prompts: What to reply to.
    """

    def __init__(self, name: str, prompts: list[Prompt]) -> None:
        self.name, self.prompts = name, prompts


class Turn(NamedTuple):
    """A batch, as places in a round."""

    round: Round
    window: list[int]  # of all that the optimiser's step is on
    own: list[int]


@dataclass
class RoundLoader(WindowLoader):
    """A round is `minibatches` windows. It is passed through `passes` times, each in a new order."""

    minibatches: int = 1
    passes: int = 1

    def __len__(self) -> int:
        return super().__len__() * self.passes

    def windows(self, epoch: int) -> Iterator[list[Turn]]:
        fresh, number = super().windows(epoch), 0
        while prompts := [prompt for window in islice(fresh, self.minibatches) for prompt in window]:
            current = Round(f"{self.seed}/{epoch}/{(number := number + 1)}", prompts)
            rng = random.Random(current.name)
            for _ in range(self.passes):
                order = rng.sample(range(len(prompts)), len(prompts))
                for start in range(0, len(order), self.window_size):
                    window = order[start : start + self.window_size]
                    yield [Turn(current, window, [place]) for place in window]


def join_turns(turns: list[Turn]) -> Turn:
    return turns[0]._replace(own=[place for turn in turns for place in turn.own])
