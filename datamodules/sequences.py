"""Sequences that fetch an item only when it is asked for, so that a million rows can stay on disk."""

from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, islice
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")


class LazySequence(Sequence[T]):
    """A sequence whose subclass supplies `item` and the length. A slice of it is a list."""

    @abstractmethod
    def item(self, index: int) -> T:
        """Return the item at an index from 0 up to the length."""

    def __getitem__(self, index: Any) -> Any:
        indices = range(len(self))[index]
        return list(map(self.item, indices)) if isinstance(indices, range) else self.item(indices)

    def __iter__(self) -> Iterator[T]:
        return map(self.item, range(len(self)))


class Mapped(LazySequence[T]):
    """What a function makes of each item of another sequence."""

    def __init__(self, function: Callable[[Any], T], items: Sequence[Any]) -> None:
        self._function = function
        self._items = items

    def __len__(self) -> int:
        return len(self._items)

    def item(self, index: int) -> T:
        return self._function(self._items[index])


class Selection(LazySequence[T]):
    """The items of another sequence at some indices, in their order."""

    def __init__(self, items: Sequence[T], indices: Sequence[int] | np.ndarray) -> None:
        self._items = items
        self._indices = indices

    def __len__(self) -> int:
        return len(self._indices)

    def item(self, index: int) -> T:
        return self._items[int(self._indices[index])]


class Concatenation(LazySequence[T]):
    """Several sequences, one after another."""

    def __init__(self, parts: Sequence[Sequence[T]]) -> None:
        self._parts = parts
        self._starts = list(accumulate(map(len, parts), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def item(self, index: int) -> T:
        part = bisect_right(self._starts, index) - 1
        return self._parts[part][index - self._starts[part]]


def in_chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """Yield the items in lists of `size`, of which the last may be shorter."""
    remaining = iter(items)
    while chunk := list(islice(remaining, size)):
        yield chunk
