"""Held-out rows: drawing them at the size asked for, and leaving out any that a model was trained on."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import numpy as np

from datamodules.errors import InputError, columns_setting, setting
from datamodules.fingerprints import Fingerprints, seeded_order
from datamodules.overlap import Overlap
from datamodules.row_keys import RowKeys, RowText
from datamodules.sequences import Concatenation, Selection
from datamodules.splits import SPLITS, Split, check_fractions

T = TypeVar("T")
SMALL_GROUP = 16  # one of this size is held out whole, whatever share is asked for
HELD_OUT: tuple[Split, ...] = ("val", "test")


@dataclass(frozen=True)
class TrainingHistory:
    """The fingerprints of the rows that a model was fine-tuned on.

    Args:
        latest: Those of the run that made the model.
        earlier: Those of all the runs before it, through any chain of exports.
        complete: Whether these are all. An export from another machine comes without any.
    """

    latest: Fingerprints = field(default_factory=Fingerprints)
    earlier: Fingerprints = field(default_factory=Fingerprints)
    complete: bool = True

    def __or__(self, other: "TrainingHistory") -> "TrainingHistory":
        """Return the rows that either of two models was trained on."""
        complete = self.complete and other.complete
        return TrainingHistory(self.latest | other.latest, self.earlier | other.earlier, complete)

    def continued(self) -> "TrainingHistory":
        """Return the history that a new run from this model begins with."""
        return TrainingHistory(earlier=self.earlier | self.latest, complete=self.complete)


class Holdout(Generic[T]):
    """Keeps one data set's validation and test items apart from what is trained on, now or in the model's history.

    Args:
        items: Rows or conversations, by the split that their file gives them.
        keys: Their fingerprints, in the order of `SPLITS`.
        history: What the model has been trained on.

    Attributes:
        indices: Each split's items, by their places among all.
        seen: How many held-out items were trained on.
    """

    def __init__(self, items: Mapping[Split, Sequence[T]], keys: RowKeys, history: TrainingHistory) -> None:
        parts = [items.get(split, ()) for split in SPLITS]
        self._items = Concatenation(parts)
        self._keys = keys
        self._overlap = Overlap(keys)
        self.history = history
        self.seen = dict.fromkeys(HELD_OUT, 0)
        starts = np.cumsum([len(part) for part in parts[:-1]])
        self.indices = dict(zip(SPLITS, np.split(np.arange(len(self._items)), starts), strict=True))

    @classmethod
    def by_texts(
        cls, items: Mapping[Split, Sequence[T]], texts_of: Callable[[T], list[RowText]], history: TrainingHistory
    ) -> "Holdout[T]":
        """Return a holdout of items that are recognised by the texts which `texts_of` gives."""
        keys = RowKeys.of(texts_of(item) for split in SPLITS for item in items.get(split, ()))
        return cls(items, keys, history)

    @property
    def splits(self) -> dict[Split, Sequence[T]]:
        return {split: Selection(self._items, indices) for split, indices in self.indices.items()}

    def draw(self, val_fraction: float, test_fraction: float, seed: int) -> None:
        """Move whole groups from training to validation and test, until each has its share of the items.

        The groups are ordered by a seeded hash. Validation takes from the front and test from the back, so that adding
        or reordering rows, or changing the other fraction, leaves a split much as it was.
        """
        check_fractions(val_fraction, test_fraction)
        if not (val_fraction or test_fraction):
            return
        pool = self.indices["train"]
        groups, subjects = self._overlap.group(pool)
        sizes = np.bincount(groups, minlength=len(subjects))
        order = seeded_order(subjects, seed)
        # Some of such a group would have to be left out of the score.
        is_poor_item = self._overlap.start_many_others(pool) | self._overlap.found_in(pool, self.history.earlier)
        is_poor = np.bincount(groups[is_poor_item], minlength=len(subjects)) > 0
        sides = np.zeros(len(subjects), np.int8)  # by group, an index into SPLITS
        shares: list[tuple[Split, float, np.ndarray]] = [
            ("test", test_fraction, order[::-1]),
            ("val", val_fraction, order),
        ]
        for split, fraction, candidates in shares:
            if not fraction:
                continue
            free = candidates[sides[candidates] == 0]
            free = free[np.argsort(is_poor[free], kind="stable")]
            if split == "val" and val_fraction + test_fraction >= 1:
                taken = free
            else:
                target = max(round(fraction * len(pool)), 1)
                taken = free[_fill(sizes[free].tolist(), target)]
                _refuse_oversized(split, int(sizes[taken].sum()), target, len(pool))
                if len(taken) == len(free) and sides.any():
                    taken = taken[:-1]  # training needs the last group more than a second held-out split does
            sides[taken] = SPLITS.index(split)
        self.hold_out(sides[groups])

    def hold_out(self, sides: np.ndarray) -> None:
        """Move each training item to its side, which is an index into `SPLITS`."""
        pool = self.indices["train"]
        self.indices["train"] = pool[:0]
        for side, split in enumerate(SPLITS):
            self.indices[split] = np.concatenate([self.indices[split], pool[sides == side]])

    def return_to_training(self, splits: Collection[Split]) -> None:
        """Train on those items of `splits` that an earlier run has spoilt for scoring, and count them as seen."""
        for split in splits:
            held_out = self.indices[split]
            is_spoilt = self._overlap.found_in(held_out, self.history.earlier)
            self.indices["train"] = np.concatenate([self.indices["train"], held_out[is_spoilt]])
            self.indices[split] = held_out[~is_spoilt]
            self.seen[split] = int(is_spoilt.sum())

    def leave_out_trained(self, keep: Collection[Split] = ()) -> None:
        """Remove and count the held-out items that overlap the training split or the history.

        In the splits `keep` they are only counted.
        """
        if not any(len(self.indices[split]) for split in HELD_OUT):
            return
        trained_sets = [self.training_fingerprints(), self.history.latest, self.history.earlier]
        for split in HELD_OUT:
            held_out = self.indices[split]
            is_seen = np.any([self._overlap.found_in(held_out, trained) for trained in trained_sets], axis=0)
            self.seen[split] += int(is_seen.sum())
            if split not in keep:
                self.indices[split] = held_out[~is_seen]

    def training_fingerprints(self) -> Fingerprints:
        """Return what a run on the training split adds to its model's history."""
        return self._overlap.fingerprints_to_record(self.indices["train"])

    def find_leaks(self, other_keys: RowKeys) -> np.ndarray:
        """Return, for each item of another data set, whether training on it would spoil a held-out item.

        It would if it overlaps that item, or if in one file the two would have stayed on one side.
        """
        held_out = np.concatenate([self.indices[split] for split in HELD_OUT])
        others = np.arange(other_keys.texts["starts_item"].sum())
        overlaps = Overlap(other_keys).would_record(others, self._overlap.fingerprints_to_look_up(held_out))
        together = Overlap(RowKeys.joined([self._keys, other_keys]))
        groups, _ = together.group(np.concatenate([held_out, others + len(self._items)]))
        return overlaps | np.isin(groups[len(held_out) :], groups[: len(held_out)])

    def require_unseen(self, split: Split, noun: str) -> None:
        """Refuse a split of which nothing is left, because all of it was trained on."""
        if self.seen.get(split) and not len(self.indices[split]):
            raise InputError(
                f"All {self.seen[split]:,} {split} {noun} were trained on, so their score would mean nothing. "
                f"Score other {noun}, or pass {setting('data.score_trained', True)} to measure what was memorised."
            )


def _fill(sizes: list[int], target: int) -> list[int]:
    """Return the places of the groups, in order, that bring the size nearer to `target`.

    If all are too large, return the smallest's.
    """
    taken = []
    total = 0
    for place, size in enumerate(sizes):
        if abs(total + size - target) < abs(total - target):
            taken.append(place)
            total += size
    return taken or sorted(range(len(sizes)), key=sizes.__getitem__)[:1]


def _refuse_oversized(split: Split, size: int, target: int, pool_size: int) -> None:
    """Refuse a held-out split of far more items than were asked for."""
    if size > max(2 * target, SMALL_GROUP):
        raise InputError(
            f"{setting(f'data.{split}_fraction')} asks for {target:,} of {pool_size:,} examples, but the smallest "
            f"group that must stay on one side has {size:,}. Pass {setting(f'data.{split}_fraction', 0)} or a split "
            f"of your own, or if `group` is not what relates the rows, {columns_setting(group=None)}."
        )
