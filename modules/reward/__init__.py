"""A Bradley-Terry reward model."""

from modules.reward.module import RewardModel
from modules.reward.scoring import score_pairs

__all__ = ["RewardModel", "score_pairs"]
