"""Whether a model's states tell anything about its action that the words of the transcript do not."""

from collections.abc import Sequence

import numpy as np
from sklearn.linear_model import LogisticRegression

from modules.audit.verdicts import ADDS_TO_WORDS, CROSS_VALIDATION_VARIANCE_FACTOR, Cases
from modules.evaluation import paired_difference
from modules.evaluation.baselines import fit_words

GAIN = "audit/gain_over_words"
USEFUL_GAIN = 0.02  # in the Brier score, of which a coin has 0.25


def compare_with_words(
    state_scores: np.ndarray, texts: Sequence[str], cases: Cases, folds: Sequence[np.ndarray]
) -> dict[str, float]:
    """Return how far the states lower the Brier score of a forecast from the words, and the verdict on that.

    It passes if the gain's interval lies above 0, and otherwise fails if that lies below `USEFUL_GAIN`.

    Args:
        state_scores: Each case's log-odds from a probe that was fitted on the other folds.
        texts: Each case's text.
        cases: What followed.
        folds: For each, a mask of the cases that it holds out.
    """
    labels = np.array(cases.labels)
    if any(len(set(labels[~held_out])) < 2 for held_out in folds):
        return {}
    words = np.array(texts, dtype=object)
    word_scores = np.zeros(len(labels))
    for held_out in folds:
        word_scores[held_out] = fit_words(words[~held_out], labels[~held_out]).decision_function(words[held_out])
    alone = _squared_errors(word_scores[:, None], labels, folds)
    together = _squared_errors(np.stack([word_scores, state_scores], 1), labels, folds)
    metrics = paired_difference(GAIN, alone, together, cases.groups)
    if f"{GAIN}_low" not in metrics:
        return metrics
    for end in (f"{GAIN}_low", f"{GAIN}_high"):
        metrics[end] = metrics[GAIN] + (metrics[end] - metrics[GAIN]) * CROSS_VALIDATION_VARIANCE_FACTOR**0.5
    if metrics[f"{GAIN}_low"] > 0:
        metrics[ADDS_TO_WORDS] = 1
    elif metrics[f"{GAIN}_high"] < USEFUL_GAIN:
        metrics[ADDS_TO_WORDS] = 0
    return metrics


def _squared_errors(scores: np.ndarray, labels: np.ndarray, folds: Sequence[np.ndarray]) -> list[float]:
    """Return each case's error, under a logistic forecast from `scores` that was fitted on the other folds."""
    forecasts = np.zeros(len(labels))
    for held_out in folds:
        forecaster = LogisticRegression().fit(scores[~held_out], labels[~held_out])
        forecasts[held_out] = forecaster.predict_proba(scores[held_out])[:, 1]
    return list((forecasts - labels) ** 2)
