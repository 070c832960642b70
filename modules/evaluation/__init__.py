"""Scores with their intervals, and the baselines that could explain them away."""

from modules.evaluation.accuracy import Accuracy, measure_accuracy
from modules.evaluation.baselines import guess_by_majority, guess_from_words
from modules.evaluation.means import mean_with_interval

__all__ = ["Accuracy", "guess_by_majority", "guess_from_words", "mean_with_interval", "measure_accuracy"]
