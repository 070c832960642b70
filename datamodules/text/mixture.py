"""Further files whose rows are mixed into training by weight, as for replay against forgetting."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

import numpy as np

from datamodules.errors import InputError, setting
from datamodules.fingerprints import Fingerprints, seeded_order
from datamodules.overlap import Overlap
from datamodules.sequences import Selection
from datamodules.text.cache.corpus import Corpus
from datamodules.text.columns import Columns

MOST_MIXED_IN = 0.99  # of an epoch, which is then a hundred times the main file


@dataclass(frozen=True)
class MixedFile:
    """The rows that one file adds to each epoch.

    Args:
        path: The file's location.
        available: How many of its rows could be drawn.
        held_out: How many could not, since they overlap a validation or test row.
        examples: Those drawn, in the file's order and with any repeats.
        fingerprints: What training on them adds to the model's history.
        digest: Tells these examples from any others.
    """

    path: str
    available: int
    held_out: int
    examples: Sequence[Any]
    fingerprints: Fingerprints
    digest: str

    @classmethod
    def draw(cls, path: str, corpus: Corpus, count: int, seed: int, is_leak: np.ndarray) -> "MixedFile":
        """Draw `count` of the rows that would leak no held-out one.

        None comes up again until all have, and a larger draw holds a smaller one.
        """
        available = np.flatnonzero(~is_leak)
        if not len(available):
            raise InputError(f"All rows of {path} overlap validation or test rows, so none can be mixed in.")
        order = seeded_order(available, seed)
        indices = np.sort(np.resize(available[order], count))
        examples = Selection(corpus.examples, indices)
        digest = sha256(corpus.digest.encode() + indices.tobytes()).hexdigest()
        fingerprints = Overlap(corpus.keys).fingerprints_to_record(indices)
        return cls(path, len(available), int(is_leak.sum()), examples, fingerprints, digest)


@dataclass(frozen=True)
class Mixture:
    """The files to mix in, and each one's share of an epoch's rows. The main file has the rest, with each row once."""

    paths: Sequence[str]
    weights: Sequence[float]

    def __post_init__(self) -> None:
        weights_setting = setting("data.mix_weights")
        if not all(self.paths):
            raise InputError(f"{setting('data.mix_paths')} has an empty name.")
        if len(self.paths) != len(self.weights):
            raise InputError(
                f"{setting('data.mix_paths')} has {len(self.paths)} and {weights_setting} {len(self.weights)}. "
                "Give each file its share of the training rows, such as 0.1 for a tenth."
            )
        if not (all(weight >= 0 for weight in self.weights) and round(sum(self.weights), 6) <= MOST_MIXED_IN):
            raise InputError(
                f"{weights_setting} are shares of the training rows, and {setting('data.path')} has the rest. "
                f"So they must be at least 0 and add up to at most {MOST_MIXED_IN}, unlike {list(self.weights)}."
            )

    def row_counts(self, main_rows: int) -> list[int]:
        """Return how many rows each file adds to those of the main file. A weight above 0 gives at least one."""
        epoch_rows = main_rows / (1 - sum(self.weights))
        return [max(round(weight * epoch_rows), bool(weight and main_rows)) for weight in self.weights]


def refuse_displaced_column(path: str, unused: Collection[str], columns: Columns) -> None:
    """Refuse a mixed file that lost a column to the `columns` setting, which was written for the main file.

    `unused` are the columns that went unread in this file, and not in the main one.
    """
    for name, source in columns.items():
        if source and name.strip().lower() in unused:
            raise InputError(
                f"{path} has a column {name}, and also {source}, which {setting('data.columns')} would read in its "
                "place. Remove one of the two from that file."
            )
