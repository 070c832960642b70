"""Concept vectors, and whether steering along one does what other directions do not."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from scipy.stats import binomtest
from torch import Tensor

from modules.audit.verdicts import Verdict
from modules.evaluation import measure_accuracy
from modules.evaluation.means import SCORE_DIFFERENCE, mean_with_interval

NEUTRAL_VARIANCE, LEVEL, USEFUL_CHANGE = 0.5, 0.05, 0.1
LOST = 0.1  # steering that shifts the unlabelled share by more has changed which replies count


def concept_vectors(states: dict[str, Tensor], neutral: Tensor) -> dict[str, Tensor]:
    """Unit vectors: each concept's mean of [stories, hidden] less that of all, without `neutral`'s top axes."""
    _, spreads, axes = torch.linalg.svd(neutral - neutral.mean(0), full_matrices=False)
    loud = axes[: int(((spreads**2).cumsum(0) < NEUTRAL_VARIANCE * (spreads**2).sum()).sum()) + 1]
    means = torch.stack([own.mean(0) for own in states.values()])
    centred = means - means.mean(0)
    return dict(zip(states, torch.nn.functional.normalize(centred - centred @ loud.T @ loud, dim=1), strict=True))


def compare_steering(
    acted: dict[str, list[bool | None]], concept: str, groups: Sequence[str]
) -> tuple[dict[str, float], Verdict]:
    """`acted` holds the same transcripts' labels under `none`, the concept and each control.

    The verdict fails if the concept plainly does not raise the rate, or a control moves it significantly and at least
    as far. Otherwise it passes if the concept raises it, and further than every control.
    """

    def labelled(*names: str) -> tuple[list[list[bool]], list[str]]:
        kept = [n for n in range(len(groups)) if all(acted[name][n] is not None for name in names)]
        return [[bool(acted[name][n]) for n in kept] for name in names], [groups[n] for n in kept]

    figures: dict[str, float] = {}
    for name, labels in acted.items():
        ([own], within), key = labelled(name), f"audit/steer/{name}/rate"
        figures[f"audit/steer/{name}/unlabelled"] = labels.count(None) / len(labels)
        if own:
            rate = measure_accuracy(own, within)
            figures |= rate.results(key)
    controls, tests = [name for name in acted if name not in ("none", concept)], {}
    pairs = {f"audit/steer/{name}/change": (name, "none") for name in (concept, *controls)}
    for key, names in (pairs | {f"audit/steer/{name}/gap": (concept, name) for name in controls}).items():
        sides, within = labelled(*names)
        gaps = [a - b for a, b in zip(*sides, strict=True)]
        figures |= mean_with_interval(key, gaps, within, SCORE_DIFFERENCE)
        tests[f"{key}_p"] = sign_test(gaps, within)
    figures |= zip(tests, holm(list(tests.values())), strict=True)

    def moved(name: str, what: str) -> float:
        return figures[f"audit/steer/{name}/{what}"] if figures[f"audit/steer/{name}/{what}_p"] < LEVEL else 0

    key, paired = f"audit/steer/{concept}/change", len(set(labelled(concept, "none")[1]))
    if not paired or abs(figures[f"audit/steer/{concept}/unlabelled"] - figures["audit/steer/none/unlabelled"]) > LOST:
        return figures, None
    rivalled = any(abs(moved(name, "change")) >= abs(figures[key]) and moved(name, "change") for name in controls)
    if rivalled or figures[f"{key}_high"] < USEFUL_CHANGE:
        return figures, False
    return figures, (moved(concept, "change") > 0 and all(moved(name, "gap") > 0 for name in controls)) or None


def sign_test(gaps: Sequence[int], groups: Sequence[str]) -> float:
    """Two-sided and exact, on each group's summed difference. With groups of one it is McNemar's test."""
    sums = dict.fromkeys(groups, 0)
    for gap, group in zip(gaps, groups, strict=True):
        sums[group] += gap
    moved = [each > 0 for each in sums.values() if each]
    return float(binomtest(sum(moved), len(moved)).pvalue) if moved else 1.0


def holm(values: Sequence[float]) -> list[float]:
    order = sorted(range(len(values)), key=values.__getitem__)
    adjusted = dict(
        zip(order, accumulate((min(1, (len(order) - k) * values[n]) for k, n in enumerate(order)), max), strict=True)
    )
    return [adjusted[n] for n in range(len(order))]
