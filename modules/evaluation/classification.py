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
    """For each classifier, `accuracy`, `f1` and `auroc`, each with `_low` and `_high`.

    With two classes, F1 and AUROC are the second's. With more, they are means over the classes that occur, each against
    the rest. One that is undefined is left out.

    Args:
        logits: [classifiers, examples, classes]
        truth: [examples]: each one's class.
        groups: Examples of one group tend to be right or wrong together.
    """
    group_ids = _number(groups)
    counts = _resample(group_ids).to(logits.device)
    guesses, classes = logits.argmax(2), range(1, 2) if logits.shape[2] == 2 else range(logits.shape[2])
    # Both are [classifiers, 1 + resamples, classes].
    f1s = torch.stack([_f1(guesses == n, truth == n, counts).T for n in classes], 2).cpu()
    aurocs = torch.stack([_auroc(_log_odds(logits, n), truth == n, counts).T for n in classes], 2).cpu()

    labels, scores = truth.cpu().numpy(), []
    for guessed, f1, auroc in zip(guesses.cpu().numpy(), f1s, aurocs, strict=True):
        score = measure_accuracy((guessed == labels).tolist(), groups).results("accuracy")
        f1_sizes = [_f1_size(x, group_ids[(guessed == n) | (labels == n)]) for n, x in _defined(classes, f1[0])]
        auroc_sizes = [_auroc_size(x, group_ids, labels == n) for n, x in _defined(classes, auroc[0])]
        for name, values, sizes in (("f1", f1, f1_sizes), ("auroc", auroc, auroc_sizes)):
            if sizes:
                size = _size_of_mean(sizes, [1] * len(sizes), group_ids)
                score |= _estimate(values.nanmean(1), size).results(name)
        scores.append(score)
    return scores


def measure_auroc(
    scores: Tensor,
    positive: Tensor,
    groups: Sequence[Hashable],
    strata: Sequence[Hashable] | None = None,
    variance_factor: float = 1,
) -> Estimate | None:
    """The AUROC with its interval, or None if there is no pair of a positive and a negative to compare.

    Args:
        scores: [examples]
        positive: [examples]
        groups: Examples of one group tend to score alike.
        strata: Only pairs within one stratum are compared.
        variance_factor: Multiplies the variance, for a source of error that resampling misses.
    """
    group_ids, stratum_ids = _number(groups), _number(strata or [0] * len(groups))
    counts = _resample(group_ids)
    wins, pairs, sizes, weights = torch.zeros(len(counts)), torch.zeros(len(counts)), [], []
    for stratum in np.unique(stratum_ids):
        rows = torch.from_numpy(stratum_ids == stratum)
        compared = counts[:, rows & positive].sum(1) * counts[:, rows & ~positive].sum(1)
        if compared[0]:
            areas = _auroc(scores[None, rows], positive[rows], counts[:, rows])[:, 0]
            wins += areas.nan_to_num() * compared
            pairs += compared
            sizes.append(_auroc_size(areas[0].item(), group_ids[rows.numpy()], positive[rows].numpy()))
            weights.append(compared[0].item())
    return _estimate(wins / pairs, _size_of_mean(sizes, weights, group_ids), variance_factor) if sizes else None


def _estimate(values: Tensor, size: SampleSize, variance_factor: float = 1) -> Estimate:
    """From the score of the sample, followed by those of the resamples. In some of these it may be undefined."""
    resampled = values[1:][values[1:].isfinite()]
    # Resampling g groups understates a variance by (g - 1) / g.
    variance = resampled.var().item() * size.least / (size.least - 1) if size.least > 1 else math.inf
    return wilson_interval(values[0].item(), variance, size, variance_factor)


def _f1_size(f1: float, group_ids: np.ndarray) -> SampleSize:
    """From the groups of the examples that have the class or are guessed to.

    The share of those that are hits is binomial, and F1 is 2 share / (1 + share). So k of them give F1 the variance
    of 2 k / (2 - F1)² trials.
    """
    worth = 2 / (2 - f1) ** 2
    return SampleSize(worth * _count_groups(group_ids), worth * len(group_ids))


def _auroc_size(auroc: float, group_ids: np.ndarray, positive: np.ndarray) -> SampleSize:
    """At worst, a trial for each group of the rarer side. At best, Hanley and McNeil's variance in Newcombe's form."""
    positives, negatives = int(positive.sum()), int((~positive).sum())
    shape = (1 - auroc) / (2 - auroc) + auroc / (1 + auroc)
    most = positives * negatives / (1 + ((positives + negatives) / 2 - 1) * shape)
    return SampleSize(min(_count_groups(group_ids[positive]), _count_groups(group_ids[~positive])), most)


def _size_of_mean(sizes: Sequence[SampleSize], weights: Sequence[float], group_ids: np.ndarray) -> SampleSize:
    """For a weighted mean over classes or strata. At worst it is worth no more than the groups that they all share."""
    if len(sizes) == 1:
        return sizes[0]
    shares = [weight / sum(weights) for weight in weights]
    least = 1 / sum(share**2 / size.least for share, size in zip(shares, sizes, strict=True))
    most = 1 / sum(share**2 / size.most for share, size in zip(shares, sizes, strict=True))
    return SampleSize(min(least, _count_groups(group_ids)), most)


def _defined(classes: Sequence[int], values: Tensor) -> list[tuple[int, float]]:
    return [(n, value) for n, value in zip(classes, values.tolist(), strict=True) if not math.isnan(value)]


def _count_groups(group_ids: np.ndarray) -> float:
    return effective_groups(np.unique(group_ids, return_counts=True)[1].tolist())


def _number(names: Sequence[Hashable]) -> np.ndarray:
    """Each name's place in the order of first appearance."""
    numbers = {name: n for n, name in enumerate(dict.fromkeys(names))}
    return np.array([numbers[name] for name in names])


def _resample(group_ids: np.ndarray) -> Tensor:
    """[1 + resamples, examples]: how often each is drawn. The first row is the sample itself."""
    groups = int(group_ids.max()) + 1
    drawn = torch.randint(groups, (RESAMPLES, groups), generator=torch.Generator().manual_seed(0))
    counts = torch.zeros(drawn.shape).scatter_add_(1, drawn, torch.ones(drawn.shape))
    return torch.cat([torch.ones(1, groups), counts])[:, torch.from_numpy(group_ids)]


def _f1(guessed: Tensor, positive: Tensor, counts: Tensor) -> Tensor:
    return 2 * (counts @ (guessed & positive).float().T) / (counts @ (guessed.float() + positive.float()).T)


def _auroc(scores: Tensor, positive: Tensor, counts: Tensor) -> Tensor:
    """The share of pairs in which the positive scores higher. A tie counts half."""
    positives, negatives, areas = counts[:, positive], counts[:, ~positive], []
    for row in scores:
        ranked, order = row[~positive].sort()
        below = torch.nn.functional.pad(negatives[:, order].cumsum(1), (1, 0))
        beaten = sum(below[:, torch.searchsorted(ranked, row[positive], side=side)] for side in ("left", "right"))
        areas.append((positives * beaten).sum(1) / 2)
    return torch.stack(areas, 1) / (positives.sum(1) * negatives.sum(1))[:, None]


def _log_odds(logits: Tensor, n: int) -> Tensor:
    """In the order of the probability, which would round to 1."""
    others = torch.cat([logits[..., :n], logits[..., n + 1 :]], 2)
    return (logits[..., n] - others.logsumexp(2)).nan_to_num(nan=-torch.inf)
