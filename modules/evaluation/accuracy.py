"""An accuracy with its n and a 95% interval."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from statistics import NormalDist

_Z = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class Accuracy:
    value: float
    low: float
    high: float
    n: int

    def results(self, key: str) -> dict[str, float]:
        return {key: self.value, f"{key}_low": self.low, f"{key}_high": self.high}


def measure_accuracy(correct: Sequence[float], groups: Sequence[Hashable]) -> Accuracy:
    """Wilson's interval, widened because items of one group (a conversation) tend to be right or wrong together.

    With hits h_g among n_g items in group g, and p = Σ h_g / n, the variance is v = Σ (h_g - p n_g)² / n². The interval
    is that of p (1 - p) / v independent items, but of no more than n. With p at 0 or 1, each group counts as one.
    A tie may count as half a hit.
    """
    n, sizes = len(correct), Counter(groups)
    hits = dict.fromkeys(sizes, 0.0)
    for group, right in zip(groups, correct, strict=True):
        hits[group] += float(right)
    p = sum(hits.values()) / n
    variance = sum((hits[group] - p * size) ** 2 for group, size in sizes.items()) / n**2
    items = len(sizes) if p in (0, 1) or len(sizes) == 1 else p * (1 - p) / max(variance, p * (1 - p) / n)
    centre = (p + _Z**2 / (2 * items)) / (1 + _Z**2 / items)
    reach = _Z * math.sqrt(p * (1 - p) / items + (_Z / (2 * items)) ** 2) / (1 + _Z**2 / items)
    return Accuracy(p, max(0.0, centre - reach), min(1.0, centre + reach), n)
