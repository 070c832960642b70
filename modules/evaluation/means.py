"""A mean with a 95% interval."""

import math
from collections.abc import Hashable, Sequence
from statistics import fmean

from modules.evaluation.intervals import GroupMeans, group_means, student_interval, weighted_mean

Bounds = tuple[float, float]  # the least and the greatest value that an item can have
SCORE: Bounds = (0, 1)
SCORE_DIFFERENCE: Bounds = (-1, 1)


def mean_with_interval(
    key: str,
    values: Sequence[float | None],
    groups: Sequence[Hashable] | None = None,
    bounds: Bounds | None = None,
    weights: Sequence[float] | None = None,
) -> dict[str, float]:
    """Return the mean under `key`, with any 95% interval that `interval_keys` finds for it.

    Args:
        key: The name of the result.
        values: One for each item. An item with None is left out, and if none is left the result is empty.
        groups: Items of one group tend to score alike. By default each item is independent.
        bounds: The least and the greatest value that an item can have.
        weights: How much each item counts. By default all count alike.
    """
    if groups is None:
        groups = range(len(values))
    if weights is None:
        weights = [1] * len(values)
    items = [
        (value, group, weight)
        for value, group, weight in zip(values, groups, weights, strict=True)
        if value is not None
    ]
    if not items:
        return {}
    kept_values, kept_groups, kept_weights = zip(*items, strict=True)
    interval = interval_keys(key, group_means(kept_values, kept_groups, kept_weights), bounds)
    return {key: weighted_mean(kept_values, kept_weights)} | interval


def interval_keys(key: str, groups: GroupMeans, bounds: Bounds | None = None) -> dict[str, float]:
    """Return `<key>_low` and `<key>_high`, the 95% interval for the mean of all items.

    With `bounds` there is always an interval. Each end is Student's after adding one group at that end's bound, which
    stands for the outcomes that a small sample has not met. So n differences of 0 give about ±3 / n.

    Without them, nothing limits what has not been met. A single group, or groups that are all alike, give no interval.
    """
    if bounds:
        usual_size = fmean(size for _, size in groups)
        low = max(bounds[0], student_interval([*groups, (bounds[0], usual_size)]).low)
        high = min(bounds[1], student_interval([*groups, (bounds[1], usual_size)]).high)
    elif math.isclose(min(mean for mean, _ in groups), max(mean for mean, _ in groups)):
        return {}
    else:
        estimate = student_interval(groups)
        low = estimate.low
        high = estimate.high
    return {f"{key}_low": low, f"{key}_high": high}
