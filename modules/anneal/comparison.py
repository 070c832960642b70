"""Curvature between arms of a study, paired by batch and by seed."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from modules.evaluation.means import interval_keys

LEAST_SEEDS = 3
TOP = "curvature/lambda_max"


@dataclass
class Trial:
    """One arm, trained with one seed."""

    arm: str
    seed: int
    results: dict[str, float]
    batches: np.ndarray  # [batches, 2]: the curvature along the top eigenvector, and the tokens
    landscape: np.ndarray  # [points, 3]: two offsets and the loss


def compare_curvature(first: Sequence[Trial], second: Sequence[Trial]) -> dict[str, float]:
    """The first's top eigenvalue less the second's, paired by batch and by seed. `ordered` is its sign, if clear."""
    gaps = np.array([a.batches[:, 0] - b.batches[:, 0] for a, b in zip(first, second, strict=True)])  # [seeds, batches]
    tokens = first[0].batches[:, 1]
    by_seed = np.average(gaps, 1, tokens)
    figures = {"lambda_max": by_seed.mean()} | _bounds("lambda_max", gaps.mean(0), tokens)
    figures |= _bounds("lambda_max_seeds", by_seed, np.ones_like(by_seed))
    if len(gaps) >= LEAST_SEEDS and len(tokens) > 1:
        signs = set(np.sign(list(figures.values())))
        has_intervals = {"lambda_max_low", "lambda_max_seeds_low"} <= figures.keys()
        figures["ordered"] = signs.pop() if has_intervals and len(signs) == 1 else 0
    return {key: float(value) for key, value in figures.items()}


def average_trials(trials: Sequence[Trial]) -> dict[str, float]:
    """Over seeds. A mean of bounds is no bound, so only a single seed keeps its own."""
    keys = [key for key in trials[0].results if len(trials) == 1 or not key.endswith(("_low", "_high"))]
    figures = {
        key: fmean(each.results[key] for each in trials) for key in keys if all(key in x.results for x in trials)
    }
    batches = np.mean([each.batches for each in trials], 0)
    return figures | _bounds(TOP, batches[:, 0], batches[:, 1]) | {"seeds": len(trials)}


def _bounds(key: str, values: np.ndarray, weights: np.ndarray) -> dict[str, float]:
    return interval_keys(key, list(zip(values.tolist(), weights.tolist(), strict=True)))
