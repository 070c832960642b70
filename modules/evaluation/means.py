"""The interval of a mean over a few batches."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from statistics import fmean

from scipy.stats import t


def mean_with_interval(key: str, values: Sequence[float], groups: Sequence[Hashable]) -> dict[str, float]:
    """Under `key`, with `_low` and `_high` from the groups' means, if there are two groups."""
    grouped = defaultdict(list)
    for value, group in zip(values, groups, strict=True):
        grouped[group].append(value)
    figures = {key: fmean(values)} if values else {}
    if len(grouped) > 1:
        figures[f"{key}_low"], figures[f"{key}_high"] = interval_of_mean([(fmean(x), len(x)) for x in grouped.values()])
    return figures


def interval_of_mean(values: Sequence[tuple[float, int]]) -> tuple[float, float]:
    """Student's 95% interval for m = Σ w x / Σ w, from n > 1 pairs (x, w).

    Its variance is n / (n - 1) Σ (w (x - m))² / (Σ w)².
    """
    n, total = len(values), sum(weight for _, weight in values)
    mean = sum(value * weight for value, weight in values) / total
    variance = n / (n - 1) * sum((weight * (value - mean)) ** 2 for value, weight in values) / total**2
    reach = float(t.ppf(0.975, n - 1)) * variance**0.5
    return mean - reach, mean + reach
