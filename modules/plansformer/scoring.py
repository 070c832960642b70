"""Written plans and ranked actions, scored by set and by size."""

import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import comb
from statistics import fmean
from typing import get_args

from datamodules.planning.curriculum import Curriculum
from datamodules.planning.strips import Atom, Problem
from datamodules.planning.text import read_plan
from datamodules.planning.validation import Outcome, Verdict, validate
from modules.backbone.replies import Reply
from modules.evaluation import measure_accuracy
from modules.evaluation.means import SCORE, mean_with_interval

FAILURES = (*get_args(Outcome)[1:], "unfinished")


@dataclass
class Attempt:
    part: str  # `test` or `ood`
    problem: Problem
    reply: Reply
    valid_scores: list[float] = field(default_factory=list)  # log-probabilities of actions after a partial plan
    invalid_scores: list[float] = field(default_factory=list)
    optimal_length: int | None = None  # sought only for a valid plan
    unsolved: str = ""  # why that search failed

    def __post_init__(self) -> None:
        lines = self.reply.text if self.reply.finished else self.reply.text.rpartition("\n")[0]
        self.steps: list[Atom | str] = read_plan(lines)
        self.verdict: Verdict = validate(self.problem, self.steps)

    @property
    def outcome(self) -> str:
        """A plan that met the token limit is never valid."""
        ran = self.verdict.outcome in ("valid", "goal_unmet")
        return "unfinished" if ran and not self.reply.finished else self.verdict.outcome


def score_attempts(attempts: Sequence[Attempt], curriculum: Curriculum) -> dict[str, float]:
    """Under `test/`, `test/ood/`, and `size_<n>/` within each. Fills in the valid plans' optimal lengths."""
    valid = [each for each in attempts if each.outcome == "valid"]
    for each, solution in zip(valid, curriculum.solver.solve([each.problem for each in valid]), strict=True):
        each.optimal_length = None if solution.plan is None else len(solution.plan)
        each.unsolved = solution.failure
    parts = defaultdict(list)
    for each in sorted(attempts, key=lambda each: (each.part != "test", curriculum.size(each.problem))):
        prefix = "test" if each.part == "test" else "test/ood"
        scored = (each, _stumbles_on_goal(each.problem, curriculum))
        parts[prefix].append(scored)
        parts[f"{prefix}/size_{curriculum.size(each.problem)}"].append(scored)
    return {f"{prefix}/{key}": value for prefix, own in parts.items() for key, value in _score(own).items()}


def _score(scored: list[tuple[Attempt, bool]]) -> dict[str, float]:
    attempts = [each for each, _ in scored]
    figures = {"n": len(attempts), "control/random_walk": fmean(lucky for _, lucky in scored)}
    figures |= _share("valid", [each.outcome == "valid" for each in attempts])
    figures |= _share("optimal", [each.optimal_length == len(each.steps) for each in attempts])
    figures["optimal_unknown"] = fmean(bool(each.unsolved) for each in attempts)
    figures |= {f"failure/{kind}": fmean(each.outcome == kind for each in attempts) for kind in FAILURES}
    if ranked := [
        (each.valid_scores, each.invalid_scores) for each in attempts if each.valid_scores and each.invalid_scores
    ]:
        areas = [fmean((a > b) + (a == b) / 2 for a in valid for b in invalid) for valid, invalid in ranked]
        figures |= _share("rank/strict", [min(valid) > max(invalid) for valid, invalid in ranked])
        figures["rank/control/strict"] = fmean(1 / comb(len(valid + invalid), len(valid)) for valid, invalid in ranked)
        figures["rank/n"] = len(ranked)
        figures |= mean_with_interval("rank/auroc", areas, range(len(areas)), SCORE)
    return figures


def _share(name: str, hits: list[bool]) -> dict[str, float]:
    return measure_accuracy(hits, range(len(hits))).results(name)


def _stumbles_on_goal(problem: Problem, curriculum: Curriculum) -> bool:
    """Whether a longest training walk, with the simulator's help, passes through the goal."""
    world = curriculum.world(problem)
    rng = random.Random(f"{curriculum.seed}/{problem.name}")
    state, goal, unwanted = map(world.encode, (problem.init, problem.goal, problem.unwanted))
    states = [state, *(after for _, after in world.wander(state, curriculum.walk_steps[1], rng))]
    return any(each & (goal | unwanted) == goal for each in states)
