"""`python -m recipes.anneal`: annealing chain-of-thought, from value conflicts to the four-arm study."""

from recipes.anneal.recipe import AnnealRecipe

__all__ = ["AnnealRecipe"]
