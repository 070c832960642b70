"""`python -m recipes.reward`: a reward model from pairs of replies."""

from recipes.reward.recipe import RewardRecipe

__all__ = ["RewardRecipe"]
