"""`python -m recipes.compare RUN RUN`: which of several runs is better, row by row."""

from recipes.compare.recipe import CompareRecipe

__all__ = ["CompareRecipe"]
