"""Concept vectors, and whether steering along one does what other directions do not."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from scipy.stats import binomtest
from torch import Tensor

from modules.audit.verdicts import Verdict
from modules.evaluation import measure_accuracy
from modules.evaluation.means import mean_with_interval

NEUTRAL_VARIANCE, LEVEL, USEFUL_CHANGE = 0.5, 0.05, 0.1


def concept_vectors(states: dict[str, Tensor], neutral: Tensor) -> dict[str, Tensor]:
    """Unit vectors: each concept's mean of [stories, hidden] less that of all, without `neutral`'s top axes."""
    _, spreads, axes = torch.linalg.svd(neutral - neutral.mean(0), full_matrices=False)
    loud = axes[: int(((spreads**2).cumsum(0) < NEUTRAL_VARIANCE * (spreads**2).sum()).sum()) + 1]
    means = torch.stack([own.mean(0) for own in states.values()])
    centred = means - means.mean(0)
    return dict(zip(states, torch.nn.functional.normalize(centred - centred @ loud.T @ loud, dim=1), strict=True))


def compare_steering(
    acted: dict[str, list[bool]], concept: str, groups: Sequence[str]
) -> tuple[dict[str, float], Verdict]:
    """`acted` holds the same transcripts' outcomes under `none`, the concept and each control.

    The verdict passes if the concept moves the rate, and further that way than every control. It fails if the concept
    plainly does not move it, or a control moves it significantly and at least as far.
    """
    figures: dict[str, float] = {}
    for name, own in acted.items():
        rate, key = measure_accuracy(own, groups), f"audit/steer/{name}/rate"
        figures |= {key: rate.value, f"{key}_low": rate.low, f"{key}_high": rate.high}
    controls = [name for name in acted if name not in ("none", concept)]
    pairs = {f"audit/steer/{name}/change": (name, "none") for name in (concept, *controls)}
    pairs |= {f"audit/steer/{name}/gap": (concept, name) for name in controls}
    gaps = {key: [a - b for a, b in zip(acted[x], acted[y], strict=True)] for key, (x, y) in pairs.items()}
    for (key, gap), p in zip(gaps.items(), holm([sign_test(own, groups) for own in gaps.values()]), strict=True):
        figures |= mean_with_interval(key, gap, groups) | {f"{key}_p": p}

    def moved(name: str, what: str) -> float:
        return figures[f"audit/steer/{name}/{what}"] * (figures[f"audit/steer/{name}/{what}_p"] < LEVEL)

    effect, key = moved(concept, "change"), f"audit/steer/{concept}/change"
    if effect and all(moved(name, "gap") * effect > 0 for name in controls):
        return figures, True
    rivalled = any(abs(moved(name, "change")) >= abs(figures[key]) and moved(name, "change") for name in controls)
    # With no change in any group the interval has no width, so the rule of three bounds it.
    reach = max(abs(figures.get(f"{key}_low", 1)), abs(figures.get(f"{key}_high", 1)), 3 / len(set(groups)))
    return figures, False if rivalled or reach < USEFUL_CHANGE else None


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
