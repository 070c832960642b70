"""Scores with their intervals, paired comparison, and the baselines that could explain a score away.

A score is a function of all its items. The classes of `metrics` collect those items over batches and ranks.
"""

from modules.evaluation.accuracy import Accuracy, measure_accuracy
from modules.evaluation.baselines import guess_by_majority, guess_from_words
from modules.evaluation.means import SCORE, mean_with_interval
from modules.evaluation.metrics import GroupedAccuracy, GroupedAUROC, GroupedF1, GroupedMean, PairedDifference
from modules.evaluation.paired import holm_correction, paired_difference, paired_sign_test

__all__ = [
    "SCORE",
    "Accuracy",
    "GroupedAUROC",
    "GroupedAccuracy",
    "GroupedF1",
    "GroupedMean",
    "PairedDifference",
    "guess_by_majority",
    "guess_from_words",
    "holm_correction",
    "mean_with_interval",
    "measure_accuracy",
    "paired_difference",
    "paired_sign_test",
]
