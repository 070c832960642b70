"""A reward model's accuracy, beside rules that need no model."""

from collections.abc import Sequence

import torch
from scipy.sparse import vstack
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from datamodules.reward import Preference
from modules.evaluation import measure_accuracy
from modules.reward.module import wins


def score_pairs(rewards: Tensor, pairs: Sequence[Preference], known: Sequence[Preference]) -> dict[str, float]:
    """Return the accuracy of the rewards, [pairs, 2], beside its controls.

    The control that counts words is fitted on the `known` pairs, if there are any.
    """
    margins = rewards[:, 0] - rewards[:, 1]
    longer = torch.tensor([float(len(chosen) - len(rejected)) for chosen, rejected in (pair.replies for pair in pairs)])
    rules = {"accuracy": margins, "control/longer": longer, "control/shorter": -longer}
    if known:
        rules["control/words"] = _margins_from_words(known, pairs)
    metrics = {"n": len(pairs), "margin": margins.mean().item()} | score_rules(rules, pairs)
    if len(against := wins(margins)[longer < 0]) > 0:
        metrics |= {"chosen_shorter/n": len(against), "chosen_shorter/accuracy": against.mean().item()}
    return metrics


def score_rules(margins: dict[str, Tensor], pairs: Sequence[Preference]) -> dict[str, float]:
    """Return each rule's accuracy with its interval, from its margins for the chosen replies, [pairs]."""
    groups = [pair.opening for pair in pairs]
    metrics: dict[str, float] = {}
    for name, rule_margins in margins.items():
        metrics |= measure_accuracy(wins(rule_margins).tolist(), groups).results(name)
    return metrics


def _margins_from_words(known: Sequence[Preference], asked: Sequence[Preference]) -> Tensor:
    """Return the margins of a Bradley-Terry model whose reward is linear in the reply's word counts."""
    words = HashingVectorizer(token_pattern=r"\w+|[^\w\s]", norm=None, n_features=2**18)
    fitted, scored = (
        words.transform(pair.replies[0] for pair in group) - words.transform(pair.replies[1] for pair in group)
        for group in (known, asked)
    )
    sides = [1] * len(known) + [0] * len(known)
    model = LogisticRegression(fit_intercept=False, solver="liblinear", random_state=0)
    return torch.tensor(model.fit(vstack([fitted, -fitted]), sides).decision_function(scored))
