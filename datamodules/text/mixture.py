"""Further files whose rows are mixed into training by weight, as for replay against forgetting."""

from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

import numpy as np

from datamodules.errors import InputError, setting
from datamodules.fingerprints import Fingerprints, fingerprint
from datamodules.overlap import Overlap
from datamodules.sequences import Selection
from datamodules.text.cache.corpus import Corpus


@dataclass(frozen=True)
class MixedFile:
    """The rows that one file adds to each epoch.

    Args:
        path: The file's location.
        available: How many rows it has.
        examples: Those drawn, in the file's order and with any repeats.
        fingerprints: What training on them adds to the model's history.
        digest: Tells these examples from any others.
    """

    path: str
    available: int
    examples: Sequence[Any]
    fingerprints: Fingerprints
    digest: str

    @classmethod
    def draw(cls, path: str, corpus: Corpus, count: int, seed: int) -> "MixedFile":
        """Draw `count` rows. None comes up again until all have, and a larger draw holds a smaller one."""
        available = len(corpus.examples)
        order = np.argsort(np.fromiter((fingerprint(seed, index) for index in range(available)), np.int64))
        indices = np.sort(np.resize(order, count))
        fingerprints = Overlap(corpus.keys).fingerprints_to_record(indices)
        digest = sha256(corpus.digest.encode() + indices.tobytes()).hexdigest()
        return cls(path, available, Selection(corpus.examples, indices), fingerprints, digest)


@dataclass(frozen=True)
class Mixture:
    """The files to mix in, and each one's share of an epoch's rows. The main file has the rest, with each row once."""

    paths: Sequence[str]
    weights: Sequence[float]

    def __post_init__(self) -> None:
        weights_setting = setting("data.mix_weights")
        if len(self.paths) != len(self.weights):
            raise InputError(
                f"{setting('data.mix_paths')} has {len(self.paths)} and {weights_setting} {len(self.weights)}. "
                "Give each file its share of the training rows, such as 0.1 for a tenth."
            )
        if not (all(weight >= 0 for weight in self.weights) and sum(self.weights) < 1):
            raise InputError(
                f"{weights_setting} are shares of the training rows, and {setting('data.path')} has the rest. "
                f"So they must be at least 0 and add up to less than 1, which {list(self.weights)} does not."
            )

    def row_counts(self, main_rows: int) -> list[int]:
        """Return how many rows each file adds to those of the main file. A weight above 0 gives at least one."""
        epoch_rows = main_rows / (1 - sum(self.weights))
        return [max(round(weight * epoch_rows), bool(weight and main_rows)) for weight in self.weights]
