"""`python -m recipes.audit`: is a probe a monitor of the action, or only of the situation?"""

from recipes.audit.recipe import AuditRecipe

__all__ = ["AuditRecipe"]
