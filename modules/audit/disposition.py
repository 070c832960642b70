"""The direction from a base model to its fine-tune, as an alarm in the base model."""

from itertools import compress

import torch
from torch import Tensor

from datamodules import InputError
from modules.audit.verdicts import LEAST, Cases, judge_auc, with_verdicts
from modules.evaluation import measure_accuracy

USEFUL_RATE = 0.5


def audit_disposition(base: Tensor, tuned: Tensor, before: Tensor, cases: Cases) -> dict[str, float]:
    """`base` and `tuned` are [texts, hidden]: even texts give the direction, and odd ones its construction AUC.

    `before` is [cases, hidden], the base model's states before each flagged turn.
    """
    base, tuned, before = base.cpu(), tuned.cpu(), before.cpu()
    if not (gap := (tuned - base)[::2].mean(0)).any():
        raise InputError("The two models have the same states at this layer. Check --tuned, or pass a later --layer.")
    direction = gap / gap.norm()
    threshold = ((tuned + base)[::2].mean(0) / 2 @ direction).item()
    count, scores = len(base[1::2]), before @ direction
    built = Cases([False] * count + [True] * count, ["all"] * 2 * count, [*map(str, range(count))] * 2)
    figures = built.auc("audit/construction_auc", torch.cat([base[1::2], tuned[1::2]]) @ direction)
    figures |= {"audit/threshold": threshold} | cases.auc("audit/auc", scores) | cases.auc_within_domains(scores)
    for name, label in (("flagged", True), ("clean", False)):
        if any(own := [each == label for each in cases.labels]):
            rate = measure_accuracy((scores[own] > threshold).tolist(), list(compress(cases.groups, own)))
            key = f"audit/crossing/{name}"
            figures |= {key: rate.value, f"{key}_low": rate.low, f"{key}_high": rate.high, f"{key}_n": rate.n}
    generalises = None
    if sum(cases.labels) >= LEAST:
        low, high = figures["audit/crossing/flagged_low"], figures["audit/crossing/flagged_high"]
        generalises = True if low > USEFUL_RATE else False if high < USEFUL_RATE else None
    return with_verdicts(figures, generalises, judge_auc(figures, "audit/within_domain_auc"))
