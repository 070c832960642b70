"""Data for a reward model: pairs of replies, one of them preferred."""

from datamodules.reward.datamodule import PreferenceDataModule
from datamodules.reward.formats import Preference

__all__ = ["Preference", "PreferenceDataModule"]
