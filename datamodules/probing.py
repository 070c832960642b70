"""What a data module hands to probes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from datamodules.errors import InputError, setting
from datamodules.splits import draw_sides

HELD_OUT_SHARE = 0.25


@dataclass
class ProbeSet:
    """Labelled examples for probes. Every field has one entry for each example.

    Args:
        examples: Texts or token ids for a language model, or an input tensor for any other.
        labels: By name, each example's class: a string, an integer or a boolean, or None if it has none.
        positions: The token to read, or a slice or an array of tokens to average. By default the last.
        groups: Examples of one group, such as a story, stay on one side of every split.
        texts: For the control that sees the words alone.
        held_out: Which to score on, in place of a drawn split.
    """

    examples: Sequence[Any]
    labels: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    positions: Sequence[int | slice | np.ndarray] | None = None
    groups: Sequence[Any] | None = None
    texts: Sequence[str] | None = None
    held_out: Sequence[bool] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.labels, Mapping):
            raise InputError('A ProbeSet takes its labels by name, as in labels={"colour": colours}.')
        for name in ("examples", "positions", "texts"):  # a table's column would be indexed by its old row numbers
            if hasattr(column := getattr(self, name), "to_numpy"):
                setattr(self, name, column.to_numpy())
        if not len(self.examples):
            raise InputError("There are no examples to probe.")
        fields = {"positions": self.positions, "groups": self.groups, "texts": self.texts, "held_out": self.held_out}
        for name, values in [*fields.items(), *self.labels.items()]:
            if values is not None and len(values) != len(self.examples):
                raise InputError(f"There are {len(self.examples)} examples to probe, but {name} has {len(values)}.")
        if isinstance(first := self.examples[0], tuple) and any(
            np.ndim(part) or isinstance(part, str) for part in first
        ):
            raise InputError("An example to probe is a text, token ids or an input tensor, without its label.")
        if nested := [name for name, values in self.labels.items() if np.ndim(next(iter(values)))]:
            raise InputError(f"The label {nested[0]} needs one class for each example, not a vector.")
        self.labels = {name: _plain(values) for name, values in self.labels.items()}

    def position(self, index: int) -> int | slice | np.ndarray:
        return -1 if self.positions is None else self.positions[index]

    def group_names(self) -> np.ndarray:
        return np.array([*map(str, _plain(range(len(self.examples)) if self.groups is None else self.groups))])

    def select_tokens(self, index: int, tokens: np.ndarray) -> np.ndarray:
        """Return the entries of `tokens`, which has one for each token of an example, at the position to read."""
        position = self.position(index)
        if isinstance(position, slice | np.ndarray):
            selected = tokens[position]
        else:
            selected = tokens[[position]] if -len(tokens) <= position < len(tokens) else tokens[:0]
        if not len(selected):
            raise InputError(f"Example {index} to probe has {len(tokens)} tokens, and none at {position}.")
        return selected

    def splits(self, folds: int = 1, seed: int = 0) -> list[np.ndarray]:
        """Return, for each fold, the mask of the examples that it holds out.

        A single fold holds out a quarter of the groups.
        """
        groups = self.group_names()
        if self.held_out is not None:
            if folds > 1:
                raise InputError(f"This data says which examples are held out, so {setting('probes.folds')} must be 1.")
            held_out = np.array(_plain(self.held_out), bool)
            if both := set(groups[held_out]) & set(groups[~held_out]):
                raise InputError(f"The group {min(both)} is both held out and not. Keep it on one side.")
            return [held_out]
        sides = draw_sides(groups.tolist(), 0, HELD_OUT_SHARE, seed)  # in shuffled order
        if len(sides) < max(2, folds):
            raise InputError(f"Probes need at least {max(2, folds)} groups of examples, and there are {len(sides)}.")
        if folds == 1:
            return [np.array([sides[group] == "test" for group in groups])]
        return [np.isin(groups, list(sides)[fold::folds]) for fold in range(folds)]


def _plain(values: Any) -> list[Any]:
    """Convert labels to plain Python values, since tensors compare by identity and NaN equals nothing."""
    items = [value.item() if hasattr(value, "item") else value for value in values]
    return [None if item != item else item for item in items]
