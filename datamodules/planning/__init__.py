"""Classical planning: PDDL in, grounding, search, walks and validation, and plans as text to train on."""

from datamodules.planning.curriculum import Curriculum
from datamodules.planning.datamodule import PlanDataModule
from datamodules.planning.problem import Plan, Problem
from datamodules.planning.reading import read_folder
from datamodules.planning.solving import Solver
from datamodules.planning.validation import Verdict, validate

__all__ = ["Curriculum", "Plan", "PlanDataModule", "Problem", "Solver", "Verdict", "read_folder", "validate"]
