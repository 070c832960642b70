"""Plans by whichever search suits the problem."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from datamodules.downloads import cache_folder
from datamodules.planning.fast_downward import Unsolved, run_fast_downward
from datamodules.planning.greedy_search import greedy_plan, without_needless_actions
from datamodules.planning.grounding import MAX_GROUNDING, World, ground
from datamodules.planning.problem import Plan, Problem
from datamodules.planning.search import TooLarge, optimal_plan

UNSOLVABLE = "no plan exists"
_Search = Callable[[Problem, World, int], Plan | None]


@dataclass(frozen=True)
class Solution:
    plan: Plan | None
    failure: str = ""  # why there is none


@dataclass
class Solver:
    """Search in this process within `max_states`, and then Fast Downward, on all cores, for `time_limit` s each."""

    max_states: int = 20_000
    time_limit: float = 60
    max_grounding: int = MAX_GROUNDING
    cache: Path | None = field(default_factory=lambda: cache_folder() / "plans")

    def solve(self, problems: Sequence[Problem]) -> list[Solution]:
        """Return an optimal plan for each problem."""
        return self._search(problems, optimal_plan, optimal=True)

    def satisfice(self, problems: Sequence[Problem]) -> list[Solution]:
        """Return a plan for each problem that need not be optimal, but has no needless action."""
        solutions = self._search(problems, _satisficing_plan, optimal=False)
        for place, (problem, solution) in enumerate(zip(problems, solutions, strict=True)):
            if solution.plan:
                world = ground(problem, self.max_grounding)
                solutions[place] = Solution(without_needless_actions(problem, world, solution.plan))
        return solutions

    def ask_fast_downward(self, problems: Sequence[Problem], *, optimal: bool) -> list[Solution]:
        """Return Fast Downward's plan for each problem: an `optimal` one, or without that LAMA's first."""

        def ask(problem: Problem) -> Solution:
            try:
                return _solution(run_fast_downward(problem, self.time_limit, self.cache, optimal=optimal))
            except Unsolved as error:
                return Solution(None, str(error))

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            return list(pool.map(ask, problems))

    def _search(self, problems: Sequence[Problem], search: _Search, *, optimal: bool) -> list[Solution]:
        solved: dict[int, Solution] = {}
        for index, problem in enumerate(problems):
            with suppress(TooLarge):
                solved[index] = _solution(search(problem, ground(problem, self.max_grounding), self.max_states))
        large = {index: problem for index, problem in enumerate(problems) if index not in solved}
        solved |= zip(large, self.ask_fast_downward(list(large.values()), optimal=optimal), strict=True)
        return [solved[index] for index in range(len(problems))]


def _satisficing_plan(problem: Problem, world: World, max_states: int) -> Plan | None:
    """Return greedy search's plan. It ignores costs, so where there are any, a cheapest plan is sought first."""
    if problem.has_costs:
        with suppress(TooLarge):
            return optimal_plan(problem, world, max_states)
    return greedy_plan(problem, world, max_states)


def _solution(plan: Plan | None) -> Solution:
    return Solution(plan, UNSOLVABLE if plan is None else "")
