"""Accuracy, F1 and AUROC of many classifiers on the same examples, with 95% intervals.

F1 and AUROC get Wilson's interval too. Resampling the groups gives their variance, and the counts of each class bound
how many trials they are worth, which keeps the interval open where every resample scores the same.
"""

import math
from collections.abc import Hashable, Sequence

import numpy as np
import torch
from torch import Tensor

from modules.evaluation.accuracy import measure_accuracy
from modules.evaluation.intervals import Estimate, SampleSize, effective_groups, wilson_interval

RESAMPLES = 400


def score_classifiers(logits: Tensor, truth: Tensor, groups: Sequence[Hashable]) -> list[dict[str, float]]:
    """Return each classifier's `accuracy`, `f1` and `auroc`, each with `_low` and `_high`.

    With two classes, F1 and AUROC are the second's. With more, they are means over the classes that occur, each against
    the rest. One that is undefined is left out.

    Args:
        logits: [classifiers, examples, classes]
        truth: [examples]: each one's class.
        groups: Examples of one group tend to be right or wrong together.
    """
    predicted = logits.argmax(2)
    f1s = measure_macro_f1(predicted, truth, groups, num_classes=logits.shape[2])
    aurocs = measure_macro_auroc(logits, truth, groups)
    scores = []
    for correct, f1, auroc in zip((predicted == truth).tolist(), f1s, aurocs, strict=True):
        score = measure_accuracy(correct, groups).results("accuracy")
        if f1:
            score |= f1.results("f1")
        if auroc:
            score |= auroc.results("auroc")
        scores.append(score)
    return scores


def measure_macro_f1(
    predicted: Tensor, truth: Tensor, groups: Sequence[Hashable], num_classes: int
) -> list[Estimate | None]:
    """Return each classifier's F1 as `score_classifiers` defines it, or None where it is undefined.

    `predicted` is [classifiers, examples], and `truth` is [examples].
    """
    group_ids = _index_by_first_appearance(groups)
    counts = _resample(group_ids).to(predicted.device)
    classes = _scored_classes(num_classes)
    by_class = [_f1(predicted == label, truth == label, counts).T for label in classes]
    f1s = torch.stack(by_class, 2).cpu()  # [classifiers, 1 + resamples, classes]
    true_labels = truth.cpu().numpy()
    estimates = []
    for predicted_labels, resampled in zip(predicted.cpu().numpy(), f1s, strict=True):
        sizes = []
        for label, f1 in _defined_scores(classes, resampled[0]).items():
            involved = (predicted_labels == label) | (true_labels == label)
            sizes.append(_f1_size(f1, group_ids[involved]))
        estimates.append(_mean_over_classes(resampled, sizes, group_ids))
    return estimates


def measure_macro_auroc(logits: Tensor, truth: Tensor, groups: Sequence[Hashable]) -> list[Estimate | None]:
    """Return each classifier's AUROC as `score_classifiers` defines it, or None where it is undefined.

    `logits` is [classifiers, examples, classes], and `truth` is [examples].
    """
    group_ids = _index_by_first_appearance(groups)
    counts = _resample(group_ids).to(logits.device)
    classes = _scored_classes(logits.shape[2])
    by_class = [_auroc(_log_odds(logits, label), truth == label, counts).T for label in classes]
    aurocs = torch.stack(by_class, 2).cpu()  # [classifiers, 1 + resamples, classes]
    true_labels = truth.cpu().numpy()
    estimates = []
    for resampled in aurocs:
        defined = _defined_scores(classes, resampled[0])
        sizes = [_auroc_size(auroc, group_ids, true_labels == label) for label, auroc in defined.items()]
        estimates.append(_mean_over_classes(resampled, sizes, group_ids))
    return estimates


def measure_auroc(
    scores: Tensor,
    positive: Tensor,
    groups: Sequence[Hashable],
    strata: Sequence[Hashable] | None = None,
    variance_factor: float = 1,
) -> Estimate | None:
    """Return the AUROC with its interval, or None if there is no pair of a positive and a negative to compare.

    Args:
        scores: [examples]
        positive: [examples]
        groups: Examples of one group tend to score alike.
        strata: Only pairs within one stratum are compared.
        variance_factor: Multiplies the variance, for a source of error that resampling misses.
    """
    group_ids = _index_by_first_appearance(groups)
    stratum_ids = _index_by_first_appearance(strata or [0] * len(groups))
    counts = _resample(group_ids)
    wins = torch.zeros(len(counts))
    pairs = torch.zeros(len(counts))
    sizes = []
    weights = []
    for stratum in np.unique(stratum_ids):
        rows = torch.from_numpy(stratum_ids == stratum)
        stratum_pairs = counts[:, rows & positive].sum(1) * counts[:, rows & ~positive].sum(1)
        if stratum_pairs[0]:
            aurocs = _auroc(scores[None, rows], positive[rows], counts[:, rows])[:, 0]
            wins += aurocs.nan_to_num() * stratum_pairs
            pairs += stratum_pairs
            sizes.append(_auroc_size(aurocs[0].item(), group_ids[rows.numpy()], positive[rows].numpy()))
            weights.append(stratum_pairs[0].item())
    if not sizes:
        return None
    return _estimate(wins / pairs, _size_of_mean(sizes, weights, group_ids), variance_factor)


def _scored_classes(num_classes: int) -> range:
    return range(1, 2) if num_classes == 2 else range(num_classes)


def _defined_scores(classes: Sequence[int], scores: Tensor) -> dict[int, float]:
    return {label: score for label, score in zip(classes, scores.tolist(), strict=True) if not math.isnan(score)}


def _mean_over_classes(scores: Tensor, sizes: Sequence[SampleSize], group_ids: np.ndarray) -> Estimate | None:
    """Average `scores`, [1 + resamples, classes], over the classes for which it is defined, which have the `sizes`."""
    if not sizes:
        return None
    return _estimate(scores.nanmean(1), _size_of_mean(sizes, [1] * len(sizes), group_ids))


def _estimate(scores: Tensor, size: SampleSize, variance_factor: float = 1) -> Estimate:
    """Make an interval from the sample's score, which is followed by the resamples'. Some of those may be undefined."""
    resampled = scores[1:][scores[1:].isfinite()]
    # Resampling g groups understates a variance by (g - 1) / g.
    variance = resampled.var().item() * size.least / (size.least - 1) if size.least > 1 else math.inf
    return wilson_interval(scores[0].item(), variance, size, variance_factor)


def _f1_size(f1: float, group_ids: np.ndarray) -> SampleSize:
    """Return how many trials an F1 is worth, given the groups of the examples that have or are predicted its class.

    The fraction p of those that are hits is binomial, and F1 is 2 p / (1 + p). So k of them give F1 the variance of
    2 k / (2 - F1)² trials.
    """
    trials_per_example = 2 / (2 - f1) ** 2
    return SampleSize(trials_per_example * _count_groups(group_ids), trials_per_example * len(group_ids))


def _auroc_size(auroc: float, group_ids: np.ndarray, positive: np.ndarray) -> SampleSize:
    """Return how many trials an AUROC is worth.

    At worst, that is one for each group of the rarer side. At best, it follows from Hanley and McNeil's variance, in
    Newcombe's form.
    """
    positives = int(positive.sum())
    negatives = int((~positive).sum())
    shape = (1 - auroc) / (2 - auroc) + auroc / (1 + auroc)
    most = positives * negatives / (1 + ((positives + negatives) / 2 - 1) * shape)
    least = min(_count_groups(group_ids[positive]), _count_groups(group_ids[~positive]))
    return SampleSize(least, most)


def _size_of_mean(sizes: Sequence[SampleSize], weights: Sequence[float], group_ids: np.ndarray) -> SampleSize:
    """Return how many trials a weighted mean over classes or strata is worth.

    At worst it is worth no more than the groups, which all its terms have in common.
    """
    if len(sizes) == 1:
        return sizes[0]
    fractions = [weight / sum(weights) for weight in weights]
    least = 1 / sum(fraction**2 / size.least for fraction, size in zip(fractions, sizes, strict=True))
    most = 1 / sum(fraction**2 / size.most for fraction, size in zip(fractions, sizes, strict=True))
    return SampleSize(min(least, _count_groups(group_ids)), most)


def _count_groups(group_ids: np.ndarray) -> float:
    _, group_sizes = np.unique(group_ids, return_counts=True)
    return effective_groups(group_sizes.tolist())


def _index_by_first_appearance(names: Sequence[Hashable]) -> np.ndarray:
    indices = {name: index for index, name in enumerate(dict.fromkeys(names))}
    return np.array([indices[name] for name in names])


def _resample(group_ids: np.ndarray) -> Tensor:
    """Return how often each example is drawn, [1 + resamples, examples]. The first row is the sample itself."""
    group_count = int(group_ids.max()) + 1
    drawn = torch.randint(group_count, (RESAMPLES, group_count), generator=torch.Generator().manual_seed(0))
    counts = torch.zeros(drawn.shape).scatter_add_(1, drawn, torch.ones(drawn.shape))
    return torch.cat([torch.ones(1, group_count), counts])[:, torch.from_numpy(group_ids)]


def _f1(predicted: Tensor, positive: Tensor, counts: Tensor) -> Tensor:
    """Return one class's F1, [1 + resamples, classifiers]."""
    true_positives = counts @ (predicted & positive).float().T
    return 2 * true_positives / (counts @ (predicted.float() + positive.float()).T)


def _auroc(scores: Tensor, positive: Tensor, counts: Tensor) -> Tensor:
    """Return the fraction of pairs in which the positive scores higher, [1 + resamples, classifiers].

    A tie counts half.
    """
    positive_counts = counts[:, positive]
    negative_counts = counts[:, ~positive]
    wins = []
    for row in scores:
        sorted_negatives, order = row[~positive].sort()
        negatives_before = torch.nn.functional.pad(negative_counts[:, order].cumsum(1), (1, 0))
        below = negatives_before[:, torch.searchsorted(sorted_negatives, row[positive], side="left")]
        below_or_tied = negatives_before[:, torch.searchsorted(sorted_negatives, row[positive], side="right")]
        wins.append((positive_counts * (below + below_or_tied)).sum(1) / 2)
    pairs = positive_counts.sum(1) * negative_counts.sum(1)
    return torch.stack(wins, 1) / pairs[:, None]


def _log_odds(logits: Tensor, label: int) -> Tensor:
    """Return a class's log-odds. They rank examples as its probability does, but do not round to 1."""
    others = torch.cat([logits[..., :label], logits[..., label + 1 :]], 2)
    return (logits[..., label] - others.logsumexp(2)).nan_to_num(nan=-torch.inf)
