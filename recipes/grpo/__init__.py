"""`python -m recipes.grpo`: reinforcement learning from groups of replies, with no value model."""

from recipes.grpo.recipe import GRPORecipe

__all__ = ["GRPORecipe"]
