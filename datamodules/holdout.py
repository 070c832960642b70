"""Held-out rows: drawing them at the size asked for, and leaving out any that a model was trained on."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from scipy.cluster.hierarchy import DisjointSet

from datamodules.errors import InputError, columns_setting, setting
from datamodules.overlap import Overlap, RowText, fingerprint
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

    latest: frozenset[int] = frozenset()
    earlier: frozenset[int] = frozenset()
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
        texts_of: The texts by which an item is recognised.
        history: What the model has been trained on.
    """

    def __init__(
        self, items: Mapping[Split, Sequence[T]], texts_of: Callable[[T], list[RowText]], history: TrainingHistory
    ) -> None:
        self.splits: dict[Split, list[T]] = {split: list(items.get(split, ())) for split in SPLITS}
        self.history = history
        self.seen = dict.fromkeys(HELD_OUT, 0)  # how many held-out items were trained on
        self._texts = {id(item): texts_of(item) for split in SPLITS for item in self.splits[split]}
        self._overlap = Overlap(text for texts in self._texts.values() for text in texts)

    def draw(self, val_fraction: float, test_fraction: float, seed: int) -> None:
        """Move whole groups from training to validation and test, until each has its share of the items.

        The groups are ordered by a seeded hash. Validation takes from the front and test from the back, so that adding
        or reordering rows, or changing the other fraction, leaves a split much as it was.
        """
        check_fractions(val_fraction, test_fraction)
        pool = self.splits["train"]
        groups = self._group(pool)
        order = sorted(groups, key=lambda subject: fingerprint(seed, subject))
        sides: dict[int, Split] = {}
        shares: list[tuple[Split, float, list[int]]] = [
            ("test", test_fraction, order[::-1]),
            ("val", val_fraction, order),
        ]
        for split, fraction, subjects in shares:
            if not fraction:
                continue
            free = [groups[subject] for subject in subjects if id(groups[subject][0]) not in sides]
            free.sort(key=self._is_poor_to_hold_out)
            takes_the_rest = split == "val" and val_fraction + test_fraction >= 1
            target = max(round(fraction * len(pool)), 1)
            taken = free if takes_the_rest else _fill(free, target)
            size = sum(map(len, taken))
            if not takes_the_rest and size > max(2 * target, SMALL_GROUP):
                raise InputError(
                    f"{setting(f'data.{split}_fraction')} asks for {target:,} of {len(pool):,} examples, but the "
                    "smallest group "
                    f"that must stay on one side has {size:,}. Pass {setting(f'data.{split}_fraction', 0)} or a split "
                    "of your own, "
                    f"or if `group` is not what relates the rows, {columns_setting(group=None)}."
                )
            if len(taken) == len(free) and sides and not takes_the_rest:
                taken = taken[:-1]  # training needs the last group more than a second held-out split does
            sides.update((id(item), split) for group in taken for item in group)
        for split in HELD_OUT:
            self.splits[split] += [item for item in pool if sides.get(id(item)) == split]
        self.splits["train"] = [item for item in pool if id(item) not in sides]

    def return_to_training(self, splits: Collection[Split]) -> None:
        """Train on those items of `splits` that an earlier run has spoilt for scoring, and count them as seen."""
        for split in splits:
            spoilt = {id(item) for item in self.splits[split] if self._is_in(item, self.history.earlier)}
            self.splits["train"] += [item for item in self.splits[split] if id(item) in spoilt]
            self.splits[split] = [item for item in self.splits[split] if id(item) not in spoilt]
            self.seen[split] = len(spoilt)

    def leave_out_trained(self, keep: Collection[Split] = ()) -> None:
        """Count the held-out items that overlap the training split or the history. All but those of `keep` go."""
        if not any(self.splits[split] for split in HELD_OUT):
            return
        trained = self.training_fingerprints() | self.history.latest | self.history.earlier
        for split in HELD_OUT:
            unseen = [item for item in self.splits[split] if not self._is_in(item, trained)]
            self.seen[split] += len(self.splits[split]) - len(unseen)
            if split not in keep:
                self.splits[split] = unseen

    def training_fingerprints(self) -> frozenset[int]:
        """Return what a run on the training split adds to its model's history."""
        texts = (text for item in self.splits["train"] for text in self._texts[id(item)])
        return frozenset(key for text in texts for key in self._overlap.fingerprints_to_record(text))

    def require_unseen(self, split: Split, noun: str) -> None:
        """Refuse a split of which nothing is left, because all of it was trained on."""
        if self.seen.get(split) and not self.splits[split]:
            raise InputError(
                f"All {self.seen[split]:,} {split} {noun} were trained on, so their score would mean nothing. "
                f"Score other {noun}, or pass {setting('data.score_trained', True)} to measure what was memorised."
            )

    def _group(self, items: list[T]) -> dict[int, list[T]]:
        """Return the items that share a subject or a named group, under the least of their subjects."""
        linked = DisjointSet()
        subjects: dict[int, int] = {}
        for item in items:
            texts = self._texts[id(item)]
            subjects[id(item)] = min(map(self._overlap.subject, texts))
            for link in {*map(self._overlap.subject, texts), *(text.group for text in texts if text.group)}:
                linked.add(link)
                linked.add(subjects[id(item)])
                linked.merge(link, subjects[id(item)])
        members = defaultdict(list)
        for item in items:
            members[linked[subjects[id(item)]]].append(item)
        return {min(subjects[id(item)] for item in group): group for group in members.values()}

    def _is_poor_to_hold_out(self, group: list[T]) -> bool:
        """Return whether some of it would then have to be left out."""
        texts = [text for item in group for text in self._texts[id(item)]]
        if any(map(self._overlap.starts_many_others, texts)):
            return True
        return any(self._is_in(item, self.history.earlier) for item in group)

    def _is_in(self, item: T, trained: frozenset[int]) -> bool:
        looked_up = map(self._overlap.fingerprints_to_look_up, self._texts[id(item)])
        return bool(trained) and any(not trained.isdisjoint(keys) for keys in looked_up)


def _fill(groups: list[list[T]], target: int) -> list[list[T]]:
    """Return the groups, in order, that bring the size nearer to `target`.

    If all are too large, return the smallest.
    """
    taken = []
    size = 0
    for group in groups:
        if abs(size + len(group) - target) < abs(size - target):
            taken.append(group)
            size += len(group)
    return taken or sorted(groups, key=len)[:1]
