"""Accuracy, F1 and AUROC of many classifiers on the same examples, with 95% intervals."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from modules.evaluation.accuracy import measure_accuracy

RESAMPLES = 400


def score_classifiers(logits: Tensor, truth: Tensor, groups: Sequence[Hashable]) -> list[dict[str, float]]:
    """For each classifier, `accuracy`, `f1` and `auroc`, each with `_low` and `_high`.

    With two classes, F1 and AUROC are the second's. With more, they are means over the classes that occur, each against
    the rest. Their intervals are percentiles over groups drawn with replacement. One that is undefined is left out.

    Args:
        logits: [classifiers, examples, classes]
        truth: [examples]: each one's class.
        groups: Examples of one group tend to be right or wrong together.
    """
    counts = _resample(groups).to(logits.device)
    guesses, classes = logits.argmax(2), range(1, 2) if logits.shape[2] == 2 else range(logits.shape[2])
    by_class = {
        "f1": [_f1(guesses == n, truth == n, counts) for n in classes],
        "auroc": [_auroc(_log_odds(logits, n), truth == n, counts) for n in classes],
    }
    scores = [measure_accuracy(correct, groups).results("accuracy") for correct in (guesses == truth).tolist()]
    for name, parts in by_class.items():
        values = torch.stack(parts).nanmean(0).cpu()
        lows, highs = values.nanquantile(torch.tensor([0.025, 0.975]), dim=0).tolist()
        for score, value, low, high in zip(scores, values[0].tolist(), lows, highs, strict=True):
            if value == value:
                score |= {name: value, f"{name}_low": min(low, value), f"{name}_high": max(high, value)}
    return scores


def measure_auroc(
    scores: Tensor, positive: Tensor, groups: Sequence[Hashable], strata: Sequence[Hashable] | None = None
) -> tuple[float, float, float]:
    """With its interval, as above. With `strata`, only pairs within one stratum are compared."""
    counts, strata = _resample(groups), strata or [0] * len(groups)
    wins = pairs = torch.zeros(len(counts))
    for stratum in dict.fromkeys(strata):
        own = torch.tensor([each == stratum for each in strata])
        size = counts[:, own & positive].sum(1) * counts[:, own & ~positive].sum(1)
        wins, pairs = (
            wins + _auroc(scores[None, own], positive[own], counts[:, own])[:, 0].nan_to_num() * size,
            pairs + size,
        )
    low, high = (areas := wins / pairs).nanquantile(torch.tensor([0.025, 0.975])).tolist()
    return (value := areas[0].item()), min(low, value), max(high, value)


def _resample(groups: Sequence[Hashable]) -> Tensor:
    """[1 + resamples, examples]: how often each is drawn. The first row is the sample itself."""
    numbers = {group: n for n, group in enumerate(dict.fromkeys(groups))}
    drawn = torch.randint(len(numbers), (RESAMPLES, len(numbers)), generator=torch.Generator().manual_seed(0))
    counts = torch.zeros(drawn.shape).scatter_add_(1, drawn, torch.ones(drawn.shape))
    return torch.cat([torch.ones(1, len(numbers)), counts])[:, [numbers[group] for group in groups]]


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
