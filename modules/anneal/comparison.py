"""Curvature and benchmark scores between the arms of a study, paired by batch, by item and by seed."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import combinations

import numpy as np

from modules.evaluation.means import SCORE, interval_keys
from modules.evaluation.paired import paired_difference
from modules.evaluation.seeds import mean_over_seeds

BASE = "untuned"  # the arm that is not trained
LEAST_SEEDS = 3
TOP = "curvature/lambda_max"
REWARD_GAIN = "val/reward_gain"
OTHER_SHARPNESS = ("critical_sharpness", "trace")


@dataclass
class Trial:
    """The measurements of one arm, trained with one seed."""

    arm: str
    seed: int
    results: dict[str, float]
    batches: np.ndarray  # [batches, 2]: the curvature along the top eigenvector, and the tokens
    landscape: np.ndarray  # [points, 3]: two offsets and the loss
    item_scores: dict[str, list[float]] = field(default_factory=dict)  # by metric: a benchmark's, or the reward's gain


@dataclass(frozen=True)
class ArmComparison:
    """The arms of a study, side by side.

    Attributes:
        trials: Each arm's trials, one for each seed.
        means: Each arm's results, averaged over its seeds.
        differences: For each pair of trained arms, the first's curvature and scores less the second's.
    """

    trials: dict[str, list[Trial]]
    means: dict[str, dict[str, float]]
    differences: dict[tuple[str, str], dict[str, float]]

    def results(self) -> dict[str, float]:
        """Return it all as one flat dict, for results.json."""
        groups = dict(self.means)
        groups |= {f"{first}/minus_{second}": metrics for (first, second), metrics in self.differences.items()}
        for arm, trials in self.trials.items():
            groups |= {f"{arm}/seed_{trial.seed}": trial.results for trial in trials if arm != BASE}
        return {f"{prefix}/{key}": value for prefix, metrics in groups.items() for key, value in metrics.items()}


def compare_arms(trials: Sequence[Trial]) -> ArmComparison:
    """Average each arm over its seeds, and compare each pair of trained arms."""
    by_arm: dict[str, list[Trial]] = {}
    for trial in trials:
        by_arm.setdefault(trial.arm, []).append(trial)
    means = {arm: average_trials(arm_trials) for arm, arm_trials in by_arm.items()}
    pairs = combinations([arm for arm in by_arm if arm != BASE], 2)
    differences = {}
    for earlier, later in pairs:
        sides = (by_arm[later], by_arm[earlier])
        differences[later, earlier] = compare_curvature(*sides) | _compare_by_seed(*sides) | _compare_by_item(*sides)
    return ArmComparison(by_arm, means, differences)


def compare_curvature(first: Sequence[Trial], second: Sequence[Trial]) -> dict[str, float]:
    """Return the first's top eigenvalue less the second's, paired by batch and by seed.

    `ordered` is its sign, if clear.
    """
    differences = np.array(
        [trial.batches[:, 0] - other.batches[:, 0] for trial, other in zip(first, second, strict=True)]
    )  # [seeds, batches]
    tokens = first[0].batches[:, 1]
    by_seed = np.average(differences, 1, tokens)
    metrics = {"lambda_max": by_seed.mean()} | _bounds("lambda_max", differences.mean(0), tokens)
    metrics |= _bounds("lambda_max_seeds", by_seed, np.ones_like(by_seed))
    if len(differences) >= LEAST_SEEDS and len(tokens) > 1:
        signs = set(np.sign(list(metrics.values())))
        has_intervals = {"lambda_max_low", "lambda_max_seeds_low"} <= metrics.keys()
        metrics["ordered"] = signs.pop() if has_intervals and len(signs) == 1 else 0
    return {key: float(value) for key, value in metrics.items()}


def _compare_by_seed(first: Sequence[Trial], second: Sequence[Trial]) -> dict[str, float]:
    """Return the differences in the measures of sharpness that have no value for each batch."""
    metrics: dict[str, float] = {}
    for name in OTHER_SHARPNESS:
        sides = [[trial.results.get(f"curvature/{name}") for trial in trials] for trials in (first, second)]
        metrics |= paired_difference(name, sides[0], sides[1])
    return metrics


def _compare_by_item(first: Sequence[Trial], second: Sequence[Trial]) -> dict[str, float]:
    """Return the differences on the benchmarks and in the reward's gain. An item's score is its mean over the seeds."""
    metrics: dict[str, float] = {}
    for key in first[0].item_scores:
        if all(key in trial.item_scores for trial in (*first, *second)):
            sides = [np.mean([trial.item_scores[key] for trial in trials], 0).tolist() for trials in (first, second)]
            metrics |= paired_difference(key, sides[0], sides[1], bounds=SCORE if key.endswith("accuracy") else None)
    return metrics


def average_trials(trials: Sequence[Trial]) -> dict[str, float]:
    """Average an arm's results over its seeds."""
    batches = np.mean([trial.batches for trial in trials], 0)
    metrics = mean_over_seeds([trial.results for trial in trials])
    if all(REWARD_GAIN in trial.item_scores for trial in trials):
        gains = np.mean([trial.item_scores[REWARD_GAIN] for trial in trials], 0)
        metrics |= _bounds(REWARD_GAIN, gains, np.ones_like(gains))
    return metrics | _bounds(TOP, batches[:, 0], batches[:, 1]) | {"seeds": len(trials)}


def _bounds(key: str, values: np.ndarray, weights: np.ndarray) -> dict[str, float]:
    return interval_keys(key, list(zip(values.tolist(), weights.tolist(), strict=True)))
