"""`python -m recipes.audit`: is a probe a monitor of the action, or only of the situation?

- `recipe.py`: the list of subcommands.
- `prefill.py`, `disposition.py`, `concepts.py`: each subcommand's flags and wiring.
- `runner.py`: the flags that all three share, and their loop over models.
- `report.py`: the tables and plots.

The methods are in `modules/audit/`, and the data is in `datamodules/audit/`.
"""

from recipes.audit.recipe import AuditRecipe

__all__ = ["AuditRecipe"]
