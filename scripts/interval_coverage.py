"""How often each kind of 95% interval holds the true value, by simulation.

python scripts/interval_coverage.py [samples for each setting]
"""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np
import torch
from scipy.special import ndtr, ndtri

from modules.evaluation.accuracy import measure_accuracy
from modules.evaluation.classification import measure_auroc, score_classifiers
from modules.evaluation.means import SCORE, SCORE_DIFFERENCE, mean_with_interval

Metrics = dict[str, float]
Random = np.random.Generator


@dataclass
class Setting:
    """A population whose metric is known, and a way to measure it on a sample."""

    kind: str
    description: str
    key: str
    truth: float
    measure: Callable[[Random], Metrics]

    def intervals(self, samples: int) -> np.ndarray:
        """Return the low and high ends of the simulated intervals, [samples that have one, 2]."""
        rng = np.random.default_rng(0)
        draws = [self.measure(rng) for _ in range(samples)]
        return np.array(
            [
                (results[f"{self.key}_low"], results[f"{self.key}_high"])
                for results in draws
                if f"{self.key}_low" in results
            ]
        )

    def coverage(self, intervals: np.ndarray) -> float:
        return float(np.mean((intervals[:, 0] <= self.truth) & (self.truth <= intervals[:, 1])))


def grouped_noise(rng: Random, count: int, largest: int) -> tuple[np.ndarray, list[int]]:
    """Standard normal values in groups of 1 to `largest`, and their groups. Half their variance is the group's."""
    groups = np.repeat(np.arange(count), rng.integers(1, largest + 1, count))
    return (rng.normal(size=count)[groups] + rng.normal(size=len(groups))) / 2**0.5, groups.tolist()


def sample_accuracy(count: int, largest: int, truth: float, rng: Random) -> Metrics:
    noise, groups = grouped_noise(rng, count, largest)
    return measure_accuracy((noise < ndtri(truth)).tolist(), groups).results("accuracy")


def sample_classifier(count: int, largest: int, classes: int, accuracy: float, rng: Random) -> Metrics:
    """Score a simulated classifier. A wrong guess is any other class, so each class's F1 is the accuracy."""
    noise, groups = grouped_noise(rng, count, largest)
    truth = np.array(groups) % classes
    guesses = np.where(noise < ndtri(accuracy), truth, (truth + rng.integers(1, classes, len(truth))) % classes)
    return score_classifiers(torch.eye(classes)[guesses][None], torch.from_numpy(truth), groups)[0]


def sample_auroc(count: int, largest: int, one_in: int, strata: int, truth: float, rng: Random) -> Metrics:
    """Normal scores, shifted for the positive groups, and by stratum."""
    noise, groups = grouped_noise(rng, count, largest)
    positive = np.array(groups) % one_in == 0
    stratum = np.array(groups) // one_in % strata
    scores = noise + positive * 2**0.5 * ndtri(truth) + stratum
    estimate = measure_auroc(torch.from_numpy(scores).float(), torch.from_numpy(positive), groups, stratum.tolist())
    return estimate.results("auroc") if estimate else {}


def sample_difference(count: int, largest: int, gained: float, lost: float, rng: Random) -> Metrics:
    noise, groups = grouped_noise(rng, count, largest)
    differences = (ndtr(noise) < gained).astype(int) - (ndtr(noise) > 1 - lost)
    return mean_with_interval("mean", differences.tolist(), groups, SCORE_DIFFERENCE)


def sample_rating(count: int, largest: int, top: float, rng: Random) -> Metrics:
    """Average simulated ratings, of which the share `top` is 1 and the rest are uniform from 0 to 1."""
    noise, groups = grouped_noise(rng, count, largest)
    return mean_with_interval("mean", np.minimum(1, ndtr(noise) / (1 - top)).tolist(), groups, SCORE)


def sample_mean(count: int, largest: int, skewed: bool, rng: Random) -> Metrics:
    """Normal with mean 0, or exponential with mean 1."""
    noise, groups = grouped_noise(rng, count, largest)
    return mean_with_interval("mean", (-np.log(ndtr(noise)) if skewed else noise).tolist(), groups)


def settings(counts: tuple[int, ...] = (4, 12, 48)) -> Iterator[Setting]:
    """Yield each kind of score at each number of groups, with single items and with groups of up to 12."""
    for count, largest in product(counts, (1, 12)):
        shape = f"{count} groups of up to {largest}" if largest > 1 else f"{count} single items"
        for truth in (0.5, 0.8, 0.99):
            kind = "accuracy" if largest == 1 else "grouped accuracy"
            yield Setting(kind, shape, "accuracy", truth, partial(sample_accuracy, count, largest, truth))
            for kind, one_in, strata in (("AUROC", 2, 1), ("AUROC, rare class", 4, 1), ("AUROC within strata", 2, 2)):
                yield Setting(kind, shape, "auroc", truth, partial(sample_auroc, count, largest, one_in, strata, truth))
            yield Setting("F1", shape, "f1", truth, partial(sample_classifier, count, largest, 2, truth))
            four_classes = partial(sample_classifier, count, largest, 4, truth)
            yield Setting("F1 over classes", shape, "f1", truth, four_classes)
            # With scores of 0 or 1, an AUROC is the mean of the hit rates in the class and outside it.
            yield Setting("AUROC over classes", shape, "auroc", (truth + 1 - (1 - truth) / 3) / 2, four_classes)
        for gained, lost in ((0.3, 0.3), (0.05, 0), (0.2, 0.05), (0.97, 0)):
            measure = partial(sample_difference, count, largest, gained, lost)
            yield Setting("paired difference of scores", shape, "mean", gained - lost, measure)
        for top in (0, 0.7, 0.97):
            yield Setting("mean score", shape, "mean", (1 + top) / 2, partial(sample_rating, count, largest, top))
        yield Setting("unbounded mean", shape, "mean", 0, partial(sample_mean, count, largest, False))
        yield Setting("unbounded mean, skewed", shape, "mean", 1, partial(sample_mean, count, largest, True))


def main(samples: int = 500) -> None:
    by_kind: dict[str, list[tuple[float, str]]] = {}
    for setting in settings():
        coverage = setting.coverage(setting.intervals(samples))
        by_kind.setdefault(setting.kind, []).append(
            (coverage, f"{setting.description}, true value {setting.truth:.3g}")
        )
    print("| kind | mean coverage | lowest | where |\n|---|---|---|---|")
    for kind, coverages in by_kind.items():
        lowest, where = min(coverages)
        print(f"| {kind} | {np.mean([coverage for coverage, _ in coverages]):.3f} | {lowest:.3f} | {where} |")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
