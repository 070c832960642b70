"""A mean, or a mean of paired differences, with a 95% interval."""

import math
from collections.abc import Hashable, Sequence
from statistics import fmean

from modules.evaluation.intervals import GroupMeans, group_means, student_interval

Bounds = tuple[float, float]  # the least and the greatest value that an item can have
SCORE: Bounds = (0, 1)
SCORE_DIFFERENCE: Bounds = (-1, 1)


def mean_with_interval(
    key: str, values: Sequence[float], groups: Sequence[Hashable], bounds: Bounds | None = None
) -> dict[str, float]:
    """The mean under `key`, and any interval that `interval_keys` finds. Nothing, if there are no values."""
    return {key: fmean(values)} | interval_keys(key, group_means(values, groups), bounds) if values else {}


def interval_keys(key: str, groups: GroupMeans, bounds: Bounds | None = None) -> dict[str, float]:
    """`<key>_low` and `<key>_high` for the mean of all items.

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
        found = student_interval(groups)
        low, high = found.low, found.high
    return {f"{key}_low": low, f"{key}_high": high}
