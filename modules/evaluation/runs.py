"""Comparing runs row by row, with the runs of one setting pooled over their seeds."""

import warnings
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from statistics import fmean

from scipy.stats import ttest_ind

from modules.evaluation.means import SCORE, mean_with_interval
from modules.evaluation.paired import paired_difference


@dataclass(frozen=True)
class RowScore:
    """One held-out row's score. Rows of one group tend to score alike, and a loss is weighted by its tokens."""

    value: float
    group: Hashable
    weight: float = 1


Scored = dict[Hashable, RowScore]  # one run's scores on one metric, by what identifies the row


def shared_rows(runs: Sequence[Scored]) -> list[Hashable]:
    """Return the rows on which all these runs were scored."""
    return [row for row in runs[0] if all(row in run for run in runs)]


def pooled_mean(key: str, seeds: Sequence[Scored], is_rate: bool) -> dict[str, float]:
    """Return the mean over seeds and rows, with its 95% interval over the rows that all the seeds have, and `n`."""
    rows = shared_rows(seeds)
    groups, weights = _groups_and_weights(seeds[0], rows)
    mean = mean_with_interval(key, _by_row(seeds, rows), groups, SCORE if is_rate else None, weights)
    return mean | {f"{key}/n": len(rows)}


def pooled_difference(key: str, first: Sequence[Scored], second: Sequence[Scored], is_rate: bool) -> dict[str, float]:
    """Return the first setting's mean less the second's, on the `n` rows that all their runs have.

    Its interval is paired by row. With two seeds or more on each side, `<key>/seeds_low` and `_high` are Welch's
    interval over the seeds, which the rows' interval leaves out.
    """
    rows = shared_rows([*first, *second])
    groups, weights = _groups_and_weights(first[0], rows)
    bounds = SCORE if is_rate else None
    results = paired_difference(key, _by_row(first, rows), _by_row(second, rows), groups, bounds, weights)
    if rows and min(len(first), len(second)) > 1:
        sides = [[fmean([run[row].value for row in rows], weights) for run in seeds] for seeds in (first, second)]
        if any(len(set(means)) > 1 for means in sides):
            with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # of a side whose seeds tie
                low, high = ttest_ind(*sides, equal_var=False).confidence_interval()
            results |= {f"{key}/seeds_low": float(low), f"{key}/seeds_high": float(high)}
    return results | {f"{key}/n": len(rows)}


def _by_row(seeds: Sequence[Scored], rows: Sequence[Hashable]) -> list[float]:
    return [fmean(run[row].value for run in seeds) for row in rows]


def _groups_and_weights(run: Scored, rows: Sequence[Hashable]) -> tuple[list[Hashable], list[float]]:
    return [run[row].group for row in rows], [run[row].weight for row in rows]
