"""`python -m recipes.ppo`: reinforcement learning of a language model against a reward."""

from recipes.ppo.recipe import PPORecipe

__all__ = ["PPORecipe"]
