"""An accuracy with its n and a 95% interval."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from modules.evaluation.intervals import (
    Estimate,
    SampleSize,
    effective_groups,
    group_means,
    mean_and_variance,
    wilson_interval,
)


@dataclass(frozen=True)
class Accuracy(Estimate):
    """An accuracy with its 95% interval, and the number of items that it is over."""

    n: int


def measure_accuracy(correct: Sequence[float], groups: Sequence[Hashable]) -> Accuracy:
    """Return the fraction of items that are right, with its 95% interval.

    The interval is Wilson's, widened because items of one group (a conversation) tend to be right or wrong together.
    With one item to a group it is Wilson's own. A tie may count as half a hit.
    """
    means = group_means(correct, groups)
    size = SampleSize(least=effective_groups(size for _, size in means), most=len(correct))
    mean, variance = mean_and_variance(means)
    estimate = wilson_interval(mean, variance, size)
    return Accuracy(estimate.value, estimate.low, estimate.high, len(correct))
