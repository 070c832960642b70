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
READING_ROW_TOKENS = 1024  # where no flag sets it


@dataclass
class Rows:
    """A slot is an index into these tensors once flattened."""

    input_ids: Tensor  # [rows, width]
    position_ids: Tensor  # [rows, width]: depth in the tree
    subtree_ends: Tensor  # [rows, width]: one past the column of the last descendant; 0 for padding
    layout: Layout
    padded_left: bool = False

    def visibility(self) -> Tensor:
        """[rows, query, key]: whether the key is the query or its ancestor. Padding sees only itself."""
        column = torch.arange(self.input_ids.shape[1], device=self.input_ids.device)
        query, key = column[:, None], column[None, :]
        return (key == query) | ((key < query) & (query < self.subtree_ends[:, None, :]))


@dataclass
class Targets:
    """Tokens to score. The logits at `slots[index[i]]` predict `tokens[i]`, which belongs to sequence `owners[i]`."""

    slots: Tensor  # [distinct slots]
    index: Tensor  # [tokens]
    tokens: Tensor  # [tokens]
    owners: Tensor  # [tokens]
    sequences: int

    def totals(self, values: Tensor) -> Tensor:
        """[sequences], the sum of `values`, [tokens], over each one's tokens."""
        return values.new_zeros(self.sequences).index_add_(0, self.owners, values)


@dataclass(frozen=True)
class Packer:
    """Lays sequences out in rows.

    Args:
        layout: "tree" shares prefixes; "flat" gives each sequence a row.
        max_row_tokens: Where a tree continues in a new row. A longer sequence gets a row of its own length.
        least_saving: Go flat unless a tree has this share fewer slots. Flat rows need no mask, and so attend faster.
    """

    layout: Layout = "tree"
    max_row_tokens: int = 4096
    least_saving: float | None = None

    @classmethod
    def for_model(
        cls, takes_trees: bool, layout: Layout = "tree", max_row_tokens: int = READING_ROW_TOKENS
    ) -> "Packer":
        """Trees where the model takes them, and where they save enough."""
        return cls(layout if takes_trees else "flat", max_row_tokens, least_saving=0.05)

    def pack(self, sequences: Sequence[Sequence[int]], *, to_continue: bool = False) -> tuple[Rows, list[np.ndarray]]:
        """Return the rows, and for each sequence the slots of its tokens.

        `to_continue` pads flat rows on the left, as generation needs: a recurrent layer cannot skip trailing padding.
        """
        order = sorted(range(len(sequences)), key=lambda n: tuple(sequences[n]))
        ordered = [tuple(sequences[n]) for n in order]
        # In sorted order, the longest prefix shared with any earlier sequence is the one shared with the previous.
        shared = [0, *(_shared_length(*pair) for pair in pairwise(ordered))]
        layout, spans = self._lay_out([len(sequence) for sequence in ordered], shared)
        width, padded_left = max(size for _, size in spans), to_continue and layout == "flat"

        input_ids, position_ids, subtree_ends = np.zeros((3, len(spans), width), dtype=np.int64)
        slots: dict[int, np.ndarray] = {}
        for row, (members, size) in enumerate(spans):
            free = width - size if padded_left else 0
            path = np.arange(0)
            for n in members:
                kept = path[: shared[n]]
                new = np.arange(free, free + len(ordered[n]) - len(kept))
                path, free = np.concatenate([kept, new]), free + len(new)
                input_ids[row, new] = ordered[n][len(kept) :]
                position_ids[row, new] = np.arange(len(kept), len(path))
                subtree_ends[row, path] = free
                slots[order[n]] = row * width + path
        rows = Rows(
            torch.tensor(input_ids), torch.tensor(position_ids), torch.tensor(subtree_ends), layout, padded_left
        )
        return rows, [slots[n] for n in range(len(sequences))]

    def _lay_out(self, lengths: list[int], shared: list[int]) -> tuple[Layout, list[tuple[list[int], int]]]:
        """Each row's sequences and size."""
        if self.layout == "tree":
            spans = self._break_into_rows(lengths, shared)
            saving = 1 - len(spans) * max(size for _, size in spans) / (len(lengths) * max(lengths))
            if self.least_saving is None or saving >= self.least_saving:
                return "tree", spans
        return "flat", [([n], length) for n, length in enumerate(lengths)]

    def _break_into_rows(self, lengths: list[int], shared: list[int]) -> list[tuple[list[int], int]]:
        """The fewest rows that the limit allows, as even as they can be."""

        def fill(width: int) -> list[tuple[list[int], int]]:
            members: list[list[int]] = []
            sizes: list[int] = []
            for n, length in enumerate(lengths):
                if sizes and sizes[-1] + length - shared[n] <= width:
                    members[-1].append(n)
                    sizes[-1] += length - shared[n]
                else:
                    members.append([n])
                    sizes.append(length)
            return list(zip(members, sizes, strict=True))

        widths = range(max(lengths), max(*lengths, self.max_row_tokens) + 1)
        fewest = len(fill(widths[-1]))
        return fill(widths[bisect_left(widths, True, key=lambda width: len(fill(width)) <= fewest)])


def _shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    differences = (n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def find_targets(
    sequences: Sequence[Sequence[int]], places: Sequence[np.ndarray], slots: Sequence[np.ndarray]
) -> Targets:
    """Aim at the tokens at `places` in each. A last token predicts nothing, so it need not have been packed."""
    sources = [path[own - 1] for own, path in zip(places, slots, strict=True)]
    distinct, index = np.unique(np.concatenate(sources), return_inverse=True)
    return Targets(
        slots=torch.tensor(distinct),
        index=torch.tensor(index),
        tokens=torch.tensor([ids[n] for ids, own in zip(sequences, places, strict=True) for n in own]),
        owners=torch.repeat_interleave(torch.tensor([len(own) for own in places])),
        sequences=len(places),
    )
