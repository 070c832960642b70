"""The training, validation and test examples of a text data module."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, reduce
from hashlib import sha256
from itertools import accumulate, pairwise
from operator import or_
from typing import Any

import numpy as np

from datamodules.errors import InputError, setting
from datamodules.fingerprints import Fingerprints, digest_of
from datamodules.holdout import Holdout, TrainingHistory
from datamodules.row_keys import RowKeys
from datamodules.sequences import Concatenation
from datamodules.splits import SPLITS, Split, draw_sides
from datamodules.text.cache.corpus import Corpus
from datamodules.text.mixture import MixedFile, Mixture


class TextSplits:
    """The examples of each split, as selections from their files.

    Args:
        corpora: By the split that they were given for.
        history: What the model has been trained on.

    Attributes:
        holdout: The splits of `corpora`.
        mixed: What other files add to the training split.
    """

    def __init__(self, corpora: Mapping[Split, Corpus], history: TrainingHistory) -> None:
        keys = RowKeys.joined([corpora[split].keys for split in SPLITS if split in corpora])
        self.holdout = Holdout({split: corpus.examples for split, corpus in corpora.items()}, keys, history)
        self.mixed: list[MixedFile] = []
        self._corpus_digests = [corpora[split].digest for split in SPLITS if split in corpora]

    @property
    def examples(self) -> dict[Split, Sequence[Any]]:
        splits = self.holdout.splits
        return splits | {"train": Concatenation([splits["train"], *(mixed.examples for mixed in self.mixed)])}

    def draw_by_opening(self, val_fraction: float, test_fraction: float, seed: int) -> None:
        """Draw version 1 of the split, which holds out a fraction of the groups of rows that open alike."""
        openings = [example.openings for example in self.holdout.splits["train"]]
        full_openings = {row_openings[-1] for row_openings in openings}
        groups = [next(filter(full_openings.__contains__, row_openings)) for row_openings in openings]
        sides = draw_sides(groups, val_fraction, test_fraction, seed)
        self.holdout.hold_out(np.array([SPLITS.index(sides[group]) for group in groups]))

    def mix_in(self, mixture: Mixture, read: Callable[[str], Corpus], seed: int) -> None:
        """Add rows of other files to the training split, but none that would leak a held-out row."""
        counts = mixture.row_counts(len(self.holdout.indices["train"]))
        for path, count in zip(mixture.paths, counts, strict=True):
            corpus = read(path)
            self.mixed.append(MixedFile.draw(path, corpus, count, seed, self.holdout.find_leaks(corpus.keys)))

    def training_fingerprints(self) -> Fingerprints:
        return reduce(or_, [mixed.fingerprints for mixed in self.mixed], self.holdout.training_fingerprints())

    def require_rows(self, split: Split) -> None:
        """Refuse a split without examples."""
        if self.examples[split]:
            return
        sizes = ", ".join(f"{len(self.examples[name])} {name}" for name in SPLITS)
        if split == "train":
            advice = f"{setting('data.path')}, or lower {setting('data.val_fraction')}"
        else:
            advice = f"{setting(f'data.{split}_path')}, or raise {setting(f'data.{split}_fraction')}"
        raise InputError(f"There are no {split} rows ({sizes}). Give some to {advice}.")

    def count_mixed(self, kept: Sequence[int]) -> list[int]:
        """Return how many examples each mixed file has among those of the training split at the places `kept`."""
        sizes = [len(mixed.examples) for mixed in self.mixed]
        bounds = accumulate(sizes, initial=len(self.holdout.indices["train"]))
        kept_before = [bisect_left(kept, bound) for bound in bounds]
        return [end - start for start, end in pairwise(kept_before)]

    @cached_property
    def mixture_digest(self) -> str:
        """Tells which rows each mixed file gave, wherever the files lie. So a run resumes only on its own mixture."""
        return digest_of([sha256(mixed.fingerprints.keys.tobytes()).hexdigest() for mixed in self.mixed])

    def digest(self, split: Split) -> str:
        """Return what tells a split's examples, in their order, from any others."""
        indices = sha256(self.holdout.indices[split].tobytes()).hexdigest()
        mixed = [mixed.digest for mixed in self.mixed] if split == "train" else []
        return digest_of((self._corpus_digests, indices, mixed))
