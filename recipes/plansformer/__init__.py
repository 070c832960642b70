"""`python -m recipes.plansformer`: train on plans, and measure the world model."""

from recipes.plansformer.recipe import PlansformerRecipe

__all__ = ["PlansformerRecipe"]
