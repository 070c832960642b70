"""The classes of a label, and whether a data set's labels can be probed for."""

from collections.abc import Hashable, Sequence
from itertools import compress
from typing import Any

import numpy as np

from datamodules import InputError
from datamodules.probing import ProbeSet

MAX_CLASSES = 256


def list_classes(name: Hashable, values: Sequence[Any]) -> list[Any]:
    """Return a label's classes in sorted order, numbers before strings. Fewer than two are refused."""
    classes = sorted(set(values) - {None}, key=lambda value: (isinstance(value, str), value))
    if len(classes) < 2:
        raise InputError(f"A probe needs two classes to learn from, and {name} has {classes or 'none'}. Add examples.")
    return classes


def check_labels(data: ProbeSet, folds: int = 1, seed: int = 0) -> list[np.ndarray]:
    """Refuse a label that leaves nothing to fit or to score, and return each fold's mask of held-out examples."""
    if not data.labels:
        raise InputError("There is nothing to probe for. Give the ProbeSet labels.")
    splits = data.splits(folds, seed)
    for name, values in data.labels.items():
        count = len(list_classes(name, values))
        if count > MAX_CLASSES:
            raise InputError(f"{name} has {count} classes, and a probe takes {MAX_CLASSES}. Put its values into bins.")
        if any(isinstance(value, float) and not value.is_integer() for value in values):
            raise InputError(f"{name} holds fractions, and a probe needs classes. Put its values into bins.")
        for held_out in splits:
            list_classes(f"{name}, outside the held-out groups,", list(compress(values, ~held_out)))
        if not any(len(labelled_rows(values, held_out)) for held_out in splits):
            raise InputError(f"No held-out example has the label {name}. Add examples.")
    return splits


def labelled_rows(values: Sequence[Any], mask: np.ndarray) -> np.ndarray:
    """Return the indices of the examples in `mask` that have this label, which is to say that it is not None."""
    labelled = np.array([value is not None for value in values])
    return np.flatnonzero(mask & labelled)
