"""Paired comparison of two methods that were scored on the same items: the mean difference, and a test of it."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from scipy.stats import binomtest

from modules.evaluation.means import Bounds, mean_with_interval

Scores = Sequence[float | None]  # one for each item; None where the item has no score


def paired_difference(
    key: str,
    first: Scores,
    second: Scores,
    groups: Sequence[Hashable] | None = None,
    bounds: Bounds | None = None,
    weights: Sequence[float] | None = None,
) -> dict[str, float]:
    """Return the mean of `first - second` under `key`, with its 95% interval under `<key>_low` and `<key>_high`.

    Pairing takes the items' own difficulty out of the interval. An item that lacks either score is left out, and if
    none is left the result is empty.

    Args:
        key: The name of the result.
        first: One method's scores.
        second: The other's scores, on the same items in the same order.
        groups: Items of one group tend to score alike. By default each item is independent.
        bounds: The least and the greatest score that either method can get, such as (0, 1) for right or wrong.
        weights: How much each item counts, such as a batch's number of tokens. By default all count alike.
    """
    difference_bounds = None
    if bounds is not None:
        span = bounds[1] - bounds[0]
        difference_bounds = (-span, span)
    return mean_with_interval(key, _differences(first, second), groups, difference_bounds, weights)


def paired_sign_test(first: Scores, second: Scores, groups: Sequence[Hashable] | None = None) -> float:
    """Return the two-sided, exact p-value of the sign test on each group's summed difference.

    With one item to a group, and scores of 0 or 1, it is McNemar's test. An item that lacks either score is left out.
    """
    if groups is None:
        groups = range(len(first))
    sums: dict[Hashable, float] = defaultdict(float)
    for difference, group in zip(_differences(first, second), groups, strict=True):
        if difference is not None:
            sums[group] += difference
    wins = sum(total > 0 for total in sums.values())
    losses = sum(total < 0 for total in sums.values())
    return float(binomtest(wins, wins + losses).pvalue) if wins or losses else 1.0


def holm_correction(p_values: Sequence[float]) -> list[float]:
    """Adjust p-values for the number of tests by Holm's step-down method, keeping their order."""
    ascending = sorted(range(len(p_values)), key=p_values.__getitem__)
    adjusted = [0.0] * len(p_values)
    largest = 0.0
    for rank, index in enumerate(ascending):
        tests_left = len(p_values) - rank
        largest = max(largest, min(1.0, tests_left * p_values[index]))
        adjusted[index] = largest
    return adjusted


def _differences(first: Scores, second: Scores) -> list[float | None]:
    return [
        None if score is None or other is None else float(score) - float(other)
        for score, other in zip(first, second, strict=True)
    ]
