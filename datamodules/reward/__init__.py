"""Data for a reward model: pairs of replies, one of them preferred."""

from datamodules.reward.datamodule import PreferenceDataModule
from datamodules.text.pairs import Preference

__all__ = ["Preference", "PreferenceDataModule"]
