"""Token sequences packed into rows, with each shared prefix stored once.

A row is a prefix tree in depth-first order, so a token's descendants are the slots right after it. One number per slot,
where its subtree ends, then gives the whole attention mask. The flat layout is the case in which nothing is shared.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import numpy as np
import torch
from torch import Tensor

Layout = Literal["tree", "flat"]
READING_ROW_TOKENS = 1024  # the row length for inference that has no setting for it


@dataclass
class Rows:
    """A batch of packed token sequences. A *slot* is an index into these tensors once they are flattened."""

    input_ids: Tensor  # [rows, width]
    position_ids: Tensor  # [rows, width]: depth in the tree
    subtree_ends: Tensor  # [rows, width]: one past the column of the last descendant; 0 for padding
    layout: Layout
    padded_left: bool = False

    def visibility(self) -> Tensor:
        """Return the attention mask, [rows, query, key]: whether the key is the query or one of its ancestors.

        Padding sees only itself.
        """
        columns = torch.arange(self.input_ids.shape[1], device=self.input_ids.device)
        query = columns[:, None]
        key = columns[None, :]
        is_ancestor = (key < query) & (query < self.subtree_ends[:, None, :])
        return (key == query) | is_ancestor


@dataclass
class Targets:
    """Tokens to score. The logits at `slots[index[i]]` predict `tokens[i]`, which belongs to sequence `owners[i]`."""

    slots: Tensor  # [distinct slots]
    index: Tensor  # [tokens]
    tokens: Tensor  # [tokens]
    owners: Tensor  # [tokens]
    sequences: int  # how many there are

    def totals(self, values: Tensor) -> Tensor:
        """Sum `values`, [tokens], over the tokens of each sequence, which gives [sequences]."""
        return values.new_zeros(self.sequences).index_add_(0, self.owners, values)


@dataclass
class _RowPlan:
    """The sequences that go into one row, as indices into the sorted sequences, and the slots that they fill."""

    members: list[int]
    size: int


@dataclass(frozen=True)
class Packer:
    """Packs token sequences into rows.

    Args:
        layout: "tree" stores each shared prefix once. "flat" gives each sequence a row.
        max_row_tokens: The length at which a tree continues in a new row. A longer sequence is not cut: it gets a row
            of its own length.
        min_saving: Use the flat layout unless a tree saves at least this fraction of the slots. Flat rows need no
            mask, and so attend faster.
    """

    layout: Layout = "tree"
    max_row_tokens: int = 4096
    min_saving: float | None = None

    @classmethod
    def for_model(
        cls, takes_trees: bool, layout: Layout = "tree", max_row_tokens: int = READING_ROW_TOKENS
    ) -> "Packer":
        """Return a packer that builds trees only if the model can read them, and only where they save enough."""
        return cls(layout if takes_trees else "flat", max_row_tokens, min_saving=0.05)

    def pack(self, sequences: Sequence[Sequence[int]], *, to_continue: bool = False) -> tuple[Rows, list[np.ndarray]]:
        """Return the rows, and for each sequence the slots of its tokens.

        `to_continue` pads flat rows on the left, as generation needs: a recurrent layer cannot skip trailing padding.
        """
        order = sorted(range(len(sequences)), key=lambda index: tuple(sequences[index]))
        sorted_sequences = [tuple(sequences[index]) for index in order]
        lengths = [len(sequence) for sequence in sorted_sequences]
        # In sorted order, the longest prefix shared with any earlier sequence is the one shared with the previous.
        prefix_lengths = [0] + [shared_length(previous, current) for previous, current in pairwise(sorted_sequences)]
        layout, plans = self._plan_rows(lengths, prefix_lengths)
        width = max(plan.size for plan in plans)
        padded_left = to_continue and layout == "flat"

        input_ids, position_ids, subtree_ends = np.zeros((3, len(plans), width), dtype=np.int64)
        slots: dict[int, np.ndarray] = {}
        for row, plan in enumerate(plans):
            next_column = width - plan.size if padded_left else 0
            path = np.arange(0)  # the columns of the latest sequence's tokens
            for member in plan.members:
                prefix_columns = path[: prefix_lengths[member]]
                new_tokens = sorted_sequences[member][len(prefix_columns) :]
                new_columns = np.arange(next_column, next_column + len(new_tokens))
                next_column += len(new_tokens)
                path = np.concatenate([prefix_columns, new_columns])
                input_ids[row, new_columns] = new_tokens
                position_ids[row, new_columns] = np.arange(len(prefix_columns), len(path))
                subtree_ends[row, path] = next_column
                slots[order[member]] = row * width + path
        rows = Rows(
            torch.tensor(input_ids), torch.tensor(position_ids), torch.tensor(subtree_ends), layout, padded_left
        )
        return rows, [slots[index] for index in range(len(sequences))]

    def _plan_rows(self, lengths: list[int], prefix_lengths: list[int]) -> tuple[Layout, list[_RowPlan]]:
        """Choose the layout, and assign the sequences to rows."""
        if self.layout == "tree":
            plans = self._plan_tree_rows(lengths, prefix_lengths)
            tree_slots = len(plans) * max(plan.size for plan in plans)
            flat_slots = len(lengths) * max(lengths)
            saving = 1 - tree_slots / flat_slots
            if self.min_saving is None or saving >= self.min_saving:
                return "tree", plans
        return "flat", [_RowPlan([index], length) for index, length in enumerate(lengths)]

    def _plan_tree_rows(self, lengths: list[int], prefix_lengths: list[int]) -> list[_RowPlan]:
        """Use the fewest rows that `max_row_tokens` allows, at the least width that needs no more of them."""
        widths = range(max(lengths), max(*lengths, self.max_row_tokens) + 1)
        fewest_rows = len(_fill_rows(lengths, prefix_lengths, widths[-1]))

        def is_wide_enough(width: int) -> bool:
            return len(_fill_rows(lengths, prefix_lengths, width)) <= fewest_rows

        least_width = widths[bisect_left(widths, True, key=is_wide_enough)]
        return _fill_rows(lengths, prefix_lengths, least_width)


def _fill_rows(lengths: list[int], prefix_lengths: list[int], width: int) -> list[_RowPlan]:
    """Add the sequences to a row in order, and start a new row whenever the next one does not fit."""
    plans: list[_RowPlan] = []
    for index, length in enumerate(lengths):
        new_slots = length - prefix_lengths[index]
        if plans and plans[-1].size + new_slots <= width:
            plans[-1].members.append(index)
            plans[-1].size += new_slots
        else:
            plans.append(_RowPlan([index], length))
    return plans


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """Return the length of the longest prefix that two sequences have in common."""
    for position, (first_token, second_token) in enumerate(zip(first, second, strict=False)):
        if first_token != second_token:
            return position
    return min(len(first), len(second))


def find_targets(
    sequences: Sequence[Sequence[int]], places: Sequence[np.ndarray], slots: Sequence[np.ndarray]
) -> Targets:
    """Find the slots whose logits predict the tokens to be scored.

    Args:
        sequences: The token ids of each sequence.
        places: For each sequence, the positions of the tokens to score.
        slots: For each sequence, the slots that `Packer.pack` gave it. A last token predicts nothing, so it need not
            have been packed.
    """
    predicting_slots = []
    tokens: list[int] = []
    for ids, positions, sequence_slots in zip(sequences, places, slots, strict=True):
        predicting_slots.append(sequence_slots[positions - 1])
        tokens += [ids[position] for position in positions]
    distinct_slots, index = np.unique(np.concatenate(predicting_slots), return_inverse=True)
    token_counts = torch.tensor([len(positions) for positions in places])
    return Targets(
        slots=torch.tensor(distinct_slots),
        index=torch.tensor(index),
        tokens=torch.tensor(tokens),
        owners=torch.repeat_interleave(token_counts),
        sequences=len(places),
    )
