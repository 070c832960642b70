"""`python -m recipes.dpo`: tune a language model on pairs of replies, with no reward model."""

from recipes.dpo.recipe import DPORecipe

__all__ = ["DPORecipe"]
