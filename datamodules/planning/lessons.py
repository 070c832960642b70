"""The plans that are taught for drawn problems, and the order of growing sizes."""

import random
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Literal, NamedTuple

from datamodules.errors import InputError
from datamodules.planning.formulas import bind
from datamodules.planning.generators import Generator
from datamodules.planning.grounding import ground
from datamodules.planning.problem import Plan, Problem
from datamodules.planning.solving import UNSOLVABLE, Solver
from datamodules.planning.walks import walk

Plans = Literal["optimal", "satisficing", "random_walk", "random_walk_pp"]


class Lesson(NamedTuple):
    """A training problem with the plan that is taught for it."""

    problem: Problem
    plan: Plan

    @property
    def cost(self) -> Decimal:
        return self.problem.cost(self.plan)

    def renamed(self, names: dict[str, str]) -> "Lesson":
        return Lesson(self.problem.renamed(names), bind(self.plan, names))


@dataclass
class LessonMaker:
    """Turns drawn problems into lessons with one kind of plan.

    Args:
        plans: That kind.
        generator: The one that drew the problems, or None if they come from a folder.
        solver: Searches for plans.
        walk_steps: The fewest and the most steps of a walk.
        names: Returns the names under which the model sees a problem.
        tally: Counts the problems that are dropped because they have no plan.
    """

    plans: Plans
    generator: Generator | None
    solver: Solver
    walk_steps: tuple[int, int]
    names: Callable[[Problem, random.Random], dict[str, str]]
    tally: Counter[str] = field(default_factory=Counter)

    def make(self, problems: list[Problem], rng: random.Random) -> list[Lesson]:
        """Return lessons from these problems. Only satisficing ones have their final names yet."""
        if self.plans == "satisficing":
            return self._satisficing(problems, rng)
        if self.plans != "optimal":
            return self._walks(problems, rng)
        if not self.generator:
            problems = [lesson.problem for lesson in self._walks(problems, rng)]
        solutions = self.solver.solve(problems)
        if failure := next((solution.failure for solution in solutions if solution.failure), None):
            raise InputError(f"A problem drawn for training has no optimal plan: {failure}, or take other plans.")
        return [Lesson(problem, solution.plan or ()) for problem, solution in zip(problems, solutions, strict=True)]

    def _walks(self, problems: list[Problem], rng: random.Random) -> list[Lesson]:
        revisit = self.plans == "random_walk"
        walks = []
        for problem in problems:
            world = ground(problem, self.solver.max_grounding)
            walks.append(walk(problem, world, rng.randint(*self.walk_steps), rng, revisit=revisit))
        return [Lesson(*walked) for walked in walks if walked]

    def _satisficing(self, problems: list[Problem], rng: random.Random) -> list[Lesson]:
        """Rename the problems first, since a teacher breaks ties by name.

        Half of a folder's problems keep their own goal, which is farther than a walk's.
        """
        if not self.generator:
            problems = [*problems[::2], *(lesson.problem for lesson in self._walks(problems[1::2], rng))]
            rng.shuffle(problems)
        problems = [problem.renamed(self.names(problem, rng)) for problem in problems]
        if self.generator:
            return [Lesson(problem, self.generator.teacher(problem)) for problem in problems]
        solutions = self.solver.satisfice(problems)
        if failures := {solution.failure for solution in solutions} - {"", UNSOLVABLE}:
            raise InputError(f"The search gave up on a problem drawn for training: {min(failures)}, or take walks.")
        self.tally.update("unsolvable" for solution in solutions if solution.failure)
        return [Lesson(problem, found.plan) for problem, found in zip(problems, solutions, strict=True) if found.plan]


def in_growing_sizes(lessons: Sequence[Lesson], sizes: Sequence[int], rng: random.Random) -> list[Lesson]:
    """Shuffle lessons so that each size joins the smaller ones in turn, within the first half, and stays to the end."""
    distinct = sorted(set(sizes))
    times = [rng.uniform(distinct.index(size) / len(distinct) / 2, 1) for size in sizes]
    return [lessons[place] for place in sorted(range(len(lessons)), key=times.__getitem__)]
