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
    n: int


def measure_accuracy(correct: Sequence[float], groups: Sequence[Hashable]) -> Accuracy:
    """Wilson's interval, widened because items of one group (a conversation) tend to be right or wrong together.

    With one item to a group it is Wilson's own. A tie may count as half a hit.
    """
    means = group_means(correct, groups)
    size = SampleSize(least=effective_groups(size for _, size in means), most=len(correct))
    found = wilson_interval(*mean_and_variance(means), size)
    return Accuracy(found.value, found.low, found.high, len(correct))
