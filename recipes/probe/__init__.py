"""`python -m recipes.probe layers`: where a label is represented, what tuning changed, and which rows teach a trait."""

from recipes.probe.recipe import ProbeRecipe

__all__ = ["ProbeRecipe"]
