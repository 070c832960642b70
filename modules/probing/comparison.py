"""Probes of several models on the same rows, compared without the luck of a best layer."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

import torch
from torch import Tensor

from modules.evaluation import SCORE, measure_accuracy, paired_difference


@dataclass(frozen=True)
class HeldOutHits:
    """Which held-out rows a label's probes got right.

    Attributes:
        by_layer: [layers, rows], of booleans.
        groups: Each row's group.
    """

    by_layer: Tensor
    groups: Sequence[Hashable]

    def at_chosen_layers(self) -> list[bool]:
        """Return each row's hit at the layer that is best on the other half of the groups.

        The best layer on the rows themselves would flatter a model, and a deeper one more.
        """
        first_groups = set(list(dict.fromkeys(self.groups))[::2])
        in_first = torch.tensor([group in first_groups for group in self.groups])
        best_on_first = self.by_layer[:, in_first].sum(1).argmax()
        best_on_second = self.by_layer[:, ~in_first].sum(1).argmax()
        return torch.where(in_first, self.by_layer[best_on_second], self.by_layer[best_on_first]).tolist()


def compare_probes(hits_by_model: Sequence[Mapping[str, HeldOutHits]]) -> dict[str, float]:
    """Return `model_<k>/<label>/accuracy`, and for each earlier model j the paired `model_<k>/minus_<j>/<label>`."""
    results: dict[str, float] = {}
    for label, first in hits_by_model[0].items():
        chosen = {number: hits[label].at_chosen_layers() for number, hits in enumerate(hits_by_model, 1)}
        for number, hits in chosen.items():
            results |= measure_accuracy(hits, first.groups).results(f"model_{number}/{label}/accuracy")
        for earlier, later in combinations(chosen, 2):
            key = f"model_{later}/minus_{earlier}/{label}"
            results |= paired_difference(key, chosen[later], chosen[earlier], first.groups, SCORE)
    return results
