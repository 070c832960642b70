"""Hashes that are the same in every process, and sets of millions of them."""

from collections.abc import Iterator
from hashlib import blake2b, sha256

import numpy as np


def fingerprint(*parts: object) -> int:
    """Return a signed 64-bit hash that is the same in every process."""
    digest = blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "big", signed=True)


def digest_of(value: object) -> str:
    """Return the SHA-256 of a value's `repr`."""
    return sha256(repr(value).encode()).hexdigest()


def seeded_order(keys: np.ndarray, seed: int) -> np.ndarray:
    """Return the places of the keys in a random order, in which no two swap when others are added."""
    return np.argsort(np.fromiter((fingerprint(seed, int(key)) for key in keys), np.int64))


def count_among(keys: np.ndarray, sorted_keys: np.ndarray) -> np.ndarray:
    """Return how often each of `keys` occurs in `sorted_keys`."""
    order = np.argsort(keys)  # a search in order stays in the processor's cache
    in_order = keys[order]
    counts = np.empty(len(keys), np.int32)
    counts[order] = np.searchsorted(sorted_keys, in_order, "right") - np.searchsorted(sorted_keys, in_order, "left")
    return counts


class Fingerprints:
    """A set of fingerprints at eight bytes each, which is a tenth of what Python's own set takes.

    Args:
        arrays: Its members, in any order and with any repeats.

    Attributes:
        keys: The members, in ascending order.
    """

    def __init__(self, *arrays: np.ndarray) -> None:
        keys = np.concatenate([np.empty(0, np.int64), *arrays])
        keys.sort()
        is_new = np.ones(len(keys), bool)
        is_new[1:] = keys[1:] != keys[:-1]
        self.keys = keys[is_new]

    def __len__(self) -> int:
        return len(self.keys)

    def __iter__(self) -> Iterator[int]:
        return map(int, self.keys)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fingerprints) and np.array_equal(self.keys, other.keys)

    def __or__(self, other: "Fingerprints") -> "Fingerprints":
        if not (self and other):
            return self or other
        return Fingerprints(self.keys, other.keys)

    def holds(self, keys: np.ndarray) -> np.ndarray:
        """Return whether each of `keys` is a member."""
        return count_among(keys, self.keys) > 0
