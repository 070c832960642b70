"""Pearson's correlation, with its interval."""

from collections.abc import Sequence

from scipy.stats import pearsonr


def correlate(key: str, first: Sequence[float], second: Sequence[float]) -> dict[str, float]:
    """Return r under `key`, with Fisher's 95% interval. Fewer than three pairs, or a constant side, give nothing."""
    if len(first) < 3 or min(len(set(first)), len(set(second))) < 2:
        return {}
    correlation = pearsonr(first, second)
    low, high = correlation.confidence_interval()
    return {key: float(correlation.statistic), f"{key}_low": float(low), f"{key}_high": float(high)}
