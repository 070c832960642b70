"""`python -m recipes.sft`: supervised fine-tuning on conversations or text."""

from recipes.sft.recipe import SFTRecipe

__all__ = ["SFTRecipe"]
