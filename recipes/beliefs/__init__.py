"""`python -m recipes.beliefs`: probes for beliefs, and steering."""

from recipes.beliefs.recipe import BeliefsRecipe

__all__ = ["BeliefsRecipe"]
