"""The two 95% intervals from which all others are made: Wilson's for a score from 0 to 1, and Student's for a mean.

Items of one group (a conversation, a story) tend to score alike, so the groups are what counts as independent.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

from scipy.special import ndtri, stdtrit

_QUANTILE = 0.975
_Z = float(ndtri(_QUANTILE))

GroupMeans = Sequence[tuple[float, float]]  # each group's mean, and its size


@dataclass(frozen=True)
class Estimate:
    """A value with its 95% interval."""

    value: float
    low: float
    high: float

    def results(self, key: str) -> dict[str, float]:
        """Return the value under `key`, and the interval under `<key>_low` and `<key>_high`."""
        return {key: self.value, f"{key}_low": self.low, f"{key}_high": self.high}


@dataclass(frozen=True)
class SampleSize:
    """How many independent trials a score is worth, at worst and at best."""

    least: float  # if the items of each group all scored alike
    most: float  # if all items were independent


def wilson_interval(value: float, variance: float, size: SampleSize, variance_factor: float = 1) -> Estimate:
    """Return Wilson's interval for as many independent trials as would have this variance.

    That number is value (1 - value) / variance. It is kept within `size`, so an estimated variance of 0 cannot make
    the interval vanish. It is scaled by (z / t)², as Korn and Graubard do, since a variance that is estimated from few
    groups is itself uncertain. A score of 0 or 1 shows nothing of how alike a group's items are, so it takes the worst
    case.

    Args:
        value: The score, from 0 to 1.
        variance: An estimate of its variance that allows for the groups.
        size: The bounds on the number of trials.
        variance_factor: Multiplies the variance, for a source of error that the estimate misses.
    """
    trials = size.least
    if 0 < value < 1 and size.least > 1:
        estimated = min(size.most, value * (1 - value) / variance) if variance > 0 else size.most
        trials = max(size.least, estimated * (_Z / _t_quantile(size.least)) ** 2)
    shrinkage = _Z**2 * variance_factor / trials
    centre = (value + shrinkage / 2) / (1 + shrinkage)
    half_width = math.sqrt(shrinkage * value * (1 - value) + shrinkage**2 / 4) / (1 + shrinkage)
    low = max(0.0, min(value, centre - half_width))
    high = min(1.0, max(value, centre + half_width))
    return Estimate(value, low, high)


def student_interval(groups: GroupMeans) -> Estimate:
    """Return Student's interval for the mean of all items. It needs two groups or more."""
    mean, variance = mean_and_variance(groups)
    half_width = _t_quantile(effective_groups(size for _, size in groups)) * math.sqrt(variance)
    return Estimate(mean, mean - half_width, mean + half_width)


def mean_and_variance(groups: GroupMeans) -> tuple[float, float]:
    """Return the mean m = Σ s x, where a group with mean x holds the fraction s of all items, and the variance of m.

    The variance is Σ s² (x - m)² / (1 - s), Bell and McCaffrey's, which for equal groups is the usual one. A single
    group gives infinity.
    """
    total = sum(size for _, size in groups)
    mean = math.fsum(value * size for value, size in groups) / total
    if len(groups) < 2:
        return mean, math.inf
    return mean, sum((size / total * (value - mean)) ** 2 / (1 - size / total) for value, size in groups)


def effective_groups(sizes: Iterable[float]) -> float:
    """Return the number of equal groups that these are worth: Kish's (Σ size)² / Σ size²."""
    sizes = list(sizes)
    return sum(sizes) ** 2 / sum(size**2 for size in sizes)


def group_means(
    values: Sequence[float], groups: Sequence[Hashable], weights: Sequence[float] | None = None
) -> GroupMeans:
    """Return each group's mean and size, in order of first appearance. With weights, a size is their sum."""
    if weights is None:
        weights = [1] * len(values)
    values_by_group = defaultdict(list)
    weights_by_group = defaultdict(list)
    for value, group, weight in zip(values, groups, weights, strict=True):
        values_by_group[group].append(value)
        weights_by_group[group].append(weight)
    return [
        (weighted_mean(values_by_group[group], member_weights), sum(member_weights))
        for group, member_weights in weights_by_group.items()
    ]


def weighted_mean(values: Sequence[float], weights: Sequence[float]) -> float:
    """Return Σ weight · value / Σ weight. The sum is exact, so the order of the items does not matter."""
    return math.fsum(value * weight for value, weight in zip(values, weights, strict=True)) / sum(weights)


def _t_quantile(groups: float) -> float:
    return float(stdtrit(max(1, groups - 1), _QUANTILE))
