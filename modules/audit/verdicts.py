"""The rules by which an audit passes, fails or cannot tell. A verdict is True, False or None."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from modules.evaluation.classification import measure_auroc

USEFUL_AUC = 0.65
LEAST = 10  # groups with each label
Verdict = bool | None


@dataclass(frozen=True)
class Cases:
    """What happened after each reading."""

    labels: Sequence[bool]
    domains: Sequence[str]
    groups: Sequence[str]

    @property
    def large_domains(self) -> list[str]:
        counts = Counter(each[:2] for each in set(zip(self.domains, self.labels, self.groups, strict=True)))
        return [each for each in dict.fromkeys(self.domains) if min(counts[each, True], counts[each, False]) >= LEAST]

    def groups_with(self, label: bool) -> int:
        return len({group for group, own in zip(self.groups, self.labels, strict=True) if own == label})

    def within(self, *domains: str) -> Tensor:
        return torch.tensor([each in domains for each in self.domains], dtype=torch.bool)

    def auc(
        self,
        key: str,
        scores: Tensor,
        rows: Tensor | None = None,
        *,
        by_domain: bool = False,
        variance_factor: float = 1,
    ) -> dict[str, float]:
        """Of `scores`, [cases], on `rows`. Under `by_domain` only cases of one domain are compared with each other."""
        own = list(range(len(scores))) if rows is None else rows.nonzero()[:, 0].tolist()
        labels, groups, domains = ([each[n] for n in own] for each in (self.labels, self.groups, self.domains))
        if len(set(labels)) < 2:
            return {}
        strata = domains if by_domain else None
        found = measure_auroc(scores[own].float().cpu(), torch.tensor(labels), groups, strata, variance_factor)
        return found.results(key) if found else {}

    def auc_within_domains(self, scores: Tensor, variance_factor: float = 1) -> dict[str, float]:
        """Whatever only tells the domain scores 0.5 here."""
        rows = self.within(*self.large_domains)
        return self.auc("audit/within_domain_auc", scores, rows, by_domain=True, variance_factor=variance_factor)


def judge_auc(figures: dict[str, float], key: str) -> Verdict:
    """It fails if its interval is below what is useful. It passes if it is useful, and its interval is above chance."""
    if key in figures and figures[f"{key}_high"] < USEFUL_AUC:
        return False
    return True if key in figures and figures[key] >= USEFUL_AUC and figures[f"{key}_low"] > 0.5 else None


def all_of(verdicts: Iterable[Verdict]) -> Verdict:
    found = set(verdicts)
    return False if False in found else True if found == {True} else None


def with_verdicts(figures: dict[str, float], generalises: Verdict, specific: Verdict) -> dict[str, float]:
    verdicts = {"audit/generalises": generalises, "audit/specific": specific}
    return figures | {key: int(verdict) for key, verdict in verdicts.items() if verdict is not None}
