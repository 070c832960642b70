"""Optimal plans by whichever search suits the problem."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from datamodules.downloads import cache_folder
from datamodules.planning.fast_downward import Unsolved, run_fast_downward
from datamodules.planning.grounding import MAX_GROUNDING, ground
from datamodules.planning.problem import Plan, Problem
from datamodules.planning.search import TooLarge, optimal_plan


@dataclass(frozen=True)
class Solution:
    plan: Plan | None
    failure: str = ""  # why there is none


@dataclass
class Solver:
    """Blind search within `max_states`, and then Fast Downward, on all cores, for `time_limit` seconds each."""

    max_states: int = 20_000
    time_limit: float = 60
    max_grounding: int = MAX_GROUNDING
    cache: Path | None = field(default_factory=lambda: cache_folder() / "plans")

    def solve(self, problems: Sequence[Problem]) -> list[Solution]:
        solved: dict[int, Solution] = {}
        for index, problem in enumerate(problems):
            try:
                solved[index] = _solution(optimal_plan(problem, ground(problem, self.max_grounding), self.max_states))
            except TooLarge:
                continue
        if large := [index for index in range(len(problems)) if index not in solved]:
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                solved |= zip(large, pool.map(self._solve_large, [problems[index] for index in large]), strict=True)
        return [solved[index] for index in range(len(problems))]

    def _solve_large(self, problem: Problem) -> Solution:
        try:
            return _solution(run_fast_downward(problem, self.time_limit, self.cache))
        except Unsolved as error:
            return Solution(None, str(error))


def _solution(plan: Plan | None) -> Solution:
    return Solution(plan, "no plan exists" if plan is None else "")
