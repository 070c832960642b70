"""`python -m recipes.costom`: train and question CoSToM's gradient bridge."""

from recipes.costom.recipe import CoSToMRecipe

__all__ = ["CoSToMRecipe"]
