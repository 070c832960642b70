"""What every recipe shares: the command line, the run folder and the report."""

from recipes.runtime.cli import RecipeCLI
from recipes.runtime.report import Findings, Plot, Table

__all__ = ["Findings", "Plot", "RecipeCLI", "Table"]
