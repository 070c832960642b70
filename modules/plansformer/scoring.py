"""Written plans and ranked actions, scored by set and by size."""

import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from math import comb
from statistics import fmean
from typing import cast, get_args

from datamodules.planning.curriculum import Curriculum
from datamodules.planning.formulas import Atom
from datamodules.planning.problem import Plan, Problem
from datamodules.planning.scope import NAME
from datamodules.planning.solving import Solver
from datamodules.planning.text import read_plan
from datamodules.planning.validation import Outcome, Verdict, validate
from modules.backbone.replies import Reply
from modules.evaluation import measure_accuracy
from modules.evaluation.means import SCORE, mean_with_interval

FAILURES = (*get_args(Outcome)[1:], "unfinished")


@dataclass
class Attempt:
    """The model's plan for one problem."""

    part: str  # `test` or `ood`
    problem: Problem
    reply: Reply
    valid_scores: list[float] = field(default_factory=list)  # log-probabilities of actions after a partial plan
    invalid_scores: list[float] = field(default_factory=list)
    optimal_plan: Plan | None = None  # sought only for a valid plan
    unsolved: str = ""  # why that search failed
    lama_plan: Plan | None = None  # sought only if it did
    samples: list["Attempt"] = field(default_factory=list)  # drawn only if this plan is not valid

    def __post_init__(self) -> None:
        lines = self.reply.text if self.reply.finished else self.reply.text.rpartition("\n")[0]
        self.steps: list[Atom | str] = read_plan(lines)
        self.verdict: Verdict = validate(self.problem, self.steps)

    @property
    def outcome(self) -> str:
        """A plan that met the token limit is never valid."""
        ran = self.verdict.outcome in ("valid", "goal_unmet")
        return "unfinished" if ran and not self.reply.finished else self.verdict.outcome

    @property
    def fault(self) -> str:
        """Why the plan is not valid, under the names of the problem's own file."""
        if self.outcome == "unfinished":
            return "the plan met the token limit"
        return NAME.sub(lambda word: self.problem.given_names.get(word[0], word[0]), self.verdict.reason)

    @property
    def cost(self) -> Decimal | None:
        """What a valid plan costs. Without action costs, that is its length."""
        return self.problem.cost(cast(Plan, self.steps)) if self.outcome == "valid" else None

    @property
    def best(self) -> "Attempt | None":
        """The cheapest valid one of this plan and its samples, if there is any."""
        valid = [attempt for attempt in (self, *self.samples) if attempt.outcome == "valid"]
        return min(valid, key=lambda attempt: cast(Decimal, attempt.cost), default=None)

    @property
    def optimal_cost(self) -> Decimal | None:
        return None if self.optimal_plan is None else self.problem.cost(self.optimal_plan)

    @property
    def length_ratio(self) -> float | None:
        """A valid plan's cost over the optimum, or where that is unknown, over the cost of LAMA's first plan."""
        reference = self.problem.cost(self.optimal_plan or self.lama_plan or ())
        return float(self.cost / reference) if reference and self.cost is not None else None

    @property
    def is_optimal(self) -> bool:
        return self.optimal_plan is not None and self.cost == self.optimal_cost


def score_attempts(attempts: Sequence[Attempt], curriculum: Curriculum, samples: int = 1) -> dict[str, float]:
    """Return the plans' metrics under `test/`, `test/ood/`, and `size_<n>/` within each.

    `samples` is the most plans that any problem was allowed. This also fills in the reference plans of the problems
    that were solved.
    """
    _find_references([attempt for attempt in attempts if attempt.outcome == "valid"], curriculum.solver)
    parts = defaultdict(list)
    for attempt in sorted(attempts, key=lambda tried: (tried.part != "test", curriculum.size(tried.problem))):
        prefix = "test" if attempt.part == "test" else "test/ood"
        scored = (attempt, _random_walk_reaches_goal(attempt.problem, curriculum))
        parts[prefix].append(scored)
        parts[f"{prefix}/size_{curriculum.size(attempt.problem)}"].append(scored)
    return {
        f"{prefix}/{key}": value
        for prefix, part_attempts in parts.items()
        for key, value in _score(part_attempts, samples).items()
    }


def _find_references(attempts: list[Attempt], solver: Solver) -> None:
    """Give each attempt an optimal plan, or if none is found in time, LAMA's first, unless that would ignore costs."""
    for attempt, solution in zip(attempts, solver.solve([attempt.problem for attempt in attempts]), strict=True):
        attempt.optimal_plan = solution.plan
        attempt.unsolved = solution.failure
    unsolved = [attempt for attempt in attempts if attempt.unsolved and not attempt.problem.has_costs]
    by_lama = solver.ask_fast_downward([attempt.problem for attempt in unsolved], optimal=False)
    for attempt, solution in zip(unsolved, by_lama, strict=True):
        attempt.lama_plan = solution.plan


def _length_ratios(attempts: list[Attempt]) -> dict[str, float]:
    """Return the mean ratio over all valid plans that have a reference, and by the kind of that reference."""
    parts = {
        "length_ratio": attempts,
        "length_ratio/optimum": [attempt for attempt in attempts if attempt.optimal_plan],
        "length_ratio/lama": [attempt for attempt in attempts if attempt.lama_plan],
    }
    metrics: dict[str, float] = {}
    for key, part in parts.items():
        if ratios := [attempt.length_ratio for attempt in part if attempt.length_ratio is not None]:
            metrics |= mean_with_interval(key, ratios, range(len(ratios)))
            metrics[f"{key}_n"] = len(ratios)
    return metrics


def _score(scored: list[tuple[Attempt, bool]], samples: int) -> dict[str, float]:
    attempts = [attempt for attempt, _ in scored]
    metrics = {"n": len(attempts), "control/random_walk": fmean(lucky for _, lucky in scored)}
    metrics |= _share("valid", [attempt.outcome == "valid" for attempt in attempts])
    metrics |= _share("optimal", [attempt.is_optimal for attempt in attempts])
    metrics |= _length_ratios(attempts)
    if samples > 1:
        metrics |= _share("best_of_n/valid", [attempt.best is not None for attempt in attempts])
        metrics["best_of_n/samples"] = samples
    metrics["optimal_unknown"] = fmean(bool(attempt.unsolved) for attempt in attempts)
    metrics |= {f"failure/{kind}": fmean(attempt.outcome == kind for attempt in attempts) for kind in FAILURES}
    if ranked := [
        (attempt.valid_scores, attempt.invalid_scores)
        for attempt in attempts
        if attempt.valid_scores and attempt.invalid_scores
    ]:
        areas = [
            fmean(
                (valid_score > invalid_score) + (valid_score == invalid_score) / 2
                for valid_score in valid
                for invalid_score in invalid
            )
            for valid, invalid in ranked
        ]
        metrics |= _share("rank/strict", [min(valid) > max(invalid) for valid, invalid in ranked])
        metrics["rank/control/strict"] = fmean(1 / comb(len(valid + invalid), len(valid)) for valid, invalid in ranked)
        metrics["rank/n"] = len(ranked)
        metrics |= mean_with_interval("rank/auroc", areas, range(len(areas)), SCORE)
    return metrics


def _share(name: str, hits: list[bool]) -> dict[str, float]:
    return measure_accuracy(hits, range(len(hits))).results(name)


def _random_walk_reaches_goal(problem: Problem, curriculum: Curriculum) -> bool:
    """Whether a longest training walk, with the simulator's help, passes through the goal."""
    world = curriculum.world(problem)
    rng = random.Random(f"{curriculum.seed}/{problem.name}")
    state = world.encode(problem.init)
    states = [state, *(after for _, after in world.wander(state, curriculum.walk_steps[1], rng))]
    return any(map(world.check(problem.goal_condition).passes, states))
