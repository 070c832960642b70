"""What every recipe shares: the command line, the run folder and the report."""

from recipes.runtime.cli import RecipeCLI
from recipes.runtime.functions import Commands, FlagsOf
from recipes.runtime.redrawing import write_report
from recipes.runtime.report import Findings, Plot, Table
from recipes.runtime.runs import LongRun, Run
from recipes.runtime.stages import Stages

__all__ = ["Commands", "Findings", "FlagsOf", "LongRun", "Plot", "RecipeCLI", "Run", "Stages", "Table", "write_report"]
