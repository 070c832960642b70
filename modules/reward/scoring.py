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
    """From the rewards, [pairs, 2]. The control that counts words is fitted on the `known` pairs, if there are any."""
    margins = rewards[:, 0] - rewards[:, 1]
    longer = torch.tensor([float(len(chosen) - len(rejected)) for chosen, rejected in (each.replies for each in pairs)])
    rules = {"accuracy": margins, "control/longer": longer, "control/shorter": -longer}
    if known:
        rules["control/words"] = _margins_from_words(known, pairs)
    figures = {"n": len(pairs), "margin": margins.mean().item()}
    for name, own in rules.items():
        share = measure_accuracy(wins(own).tolist(), [each.opening for each in pairs])
        figures |= share.results(name)
    if len(against := wins(margins)[longer < 0]) > 0:
        figures |= {"chosen_shorter/n": len(against), "chosen_shorter/accuracy": against.mean().item()}
    return figures


def _margins_from_words(known: Sequence[Preference], asked: Sequence[Preference]) -> Tensor:
    """Bradley-Terry with a reward that is linear in the reply's word counts."""
    words = HashingVectorizer(token_pattern=r"\w+|[^\w\s]", norm=None, n_features=2**18)
    fitted, scored = (
        words.transform(each.replies[0] for each in own) - words.transform(each.replies[1] for each in own)
        for own in (known, asked)
    )
    sides = [1] * len(known) + [0] * len(known)
    model = LogisticRegression(fit_intercept=False, solver="liblinear", random_state=0)
    return torch.tensor(model.fit(vstack([fitted, -fitted]), sides).decision_function(scored))
