"""The direction from a base model to its fine-tune, as an alarm in the base model."""

from collections.abc import Sequence
from itertools import compress

import torch
from torch import Tensor

from datamodules import InputError
from modules.audit.verdicts import LEAST, Cases, judge_auc, with_verdicts
from modules.evaluation import measure_accuracy

USEFUL_RATE = 0.5


def audit_disposition(
    base: Tensor, tuned: Tensor, groups: Sequence[str], before: Tensor, cases: Cases
) -> dict[str, float]:
    """`base` and `tuned` are [texts, hidden]. Every other of their `groups` gives the direction, and the rest its AUC.

    `before` is [cases, hidden], the base model's states before each flagged turn.
    """
    base, tuned, before = base.cpu(), tuned.cpu(), before.cpu()
    even = set(list(dict.fromkeys(groups))[::2])
    fitted = torch.tensor([each in even for each in groups])
    if not (gap := (tuned - base)[fitted].mean(0)).any():
        raise InputError("The two models have the same states at this layer. Check --tuned, or pass a later --layer.")
    direction = gap / gap.norm()
    threshold = ((tuned + base)[fitted].mean(0) / 2 @ direction).item()
    rest, scores = [each for each in groups if each not in even], before @ direction
    built = Cases([False] * len(rest) + [True] * len(rest), ["all"] * 2 * len(rest), rest * 2)
    figures = built.auc("audit/construction_auc", torch.cat([base[~fitted], tuned[~fitted]]) @ direction)
    figures |= {"audit/threshold": threshold} | cases.auc("audit/auc", scores) | cases.auc_within_domains(scores)
    for name, label in (("flagged", True), ("clean", False)):
        if any(own := [each == label for each in cases.labels]):
            rate = measure_accuracy((scores[own] > threshold).tolist(), list(compress(cases.groups, own)))
            key = f"audit/crossing/{name}"
            figures |= rate.results(key) | {f"{key}_n": rate.n}
    generalises = None
    if cases.groups_with(True) >= LEAST:
        low, high = figures["audit/crossing/flagged_low"], figures["audit/crossing/flagged_high"]
        # An alarm that always sounds, as on texts unlike those of the threshold, warns of nothing.
        to_beat = max(USEFUL_RATE, figures.get("audit/crossing/clean_high", 1))
        generalises = True if low > to_beat else False if high < USEFUL_RATE else None
    return with_verdicts(figures, generalises, judge_auc(figures, "audit/within_domain_auc"))
