"""`python -m recipes.curvature measure`: the sharpness of a model's loss, and the landscape around its weights."""

from recipes.curvature.recipe import CurvatureRecipe

__all__ = ["CurvatureRecipe"]
