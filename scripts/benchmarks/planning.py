"""Time the making of training plans on one core, against a call of Fast Downward's driver for each problem."""

import time
from typing import Any

from datamodules.planning.curriculum import Curriculum, Plans
from datamodules.planning.fast_downward import run_fast_downward
from datamodules.planning.text import write_plan, write_prompt


def planning(plans: int = 10_000, driven: int = 40) -> dict[str, Any]:
    """Draw Blocksworld problems of 3 to 5 blocks, solve them or walk from them, rename them and write them out.

    Args:
        plans: How many plans of each kind to make.
        driven: How many of the same problems Fast Downward solves.
    """
    optimal_rate, curriculum = _make_plans("optimal", plans)
    walk_rate, _ = _make_plans("random_walk", plans)
    walk_pp_rate, _ = _make_plans("random_walk_pp", plans)

    began = time.perf_counter()
    for problem, plan in curriculum.training[:driven]:
        if len(run_fast_downward(problem, 60, cache=None) or ()) != len(plan):
            raise RuntimeError(f"Fast Downward disagrees on the length for {problem}")
    driver_rate = driven / (time.perf_counter() - began)
    return {
        "optimal_per_second": round(optimal_rate, 1),
        "random_walk_per_second": round(walk_rate, 1),
        "random_walk_pp_per_second": round(walk_pp_rate, 1),
        "fast_downward_per_second": round(driver_rate, 1),
        "ratio": round(optimal_rate / driver_rate, 1),
    }


def _make_plans(kind: Plans, count: int) -> tuple[float, Curriculum]:
    """Return how many plans were made and written out in a second, and the curriculum that holds them."""
    began = time.perf_counter()
    curriculum = Curriculum(plans=kind, counts=(count, 0, 0, 0), walk_steps=(20, 20))
    texts = [write_prompt(problem) + write_plan(problem, plan) for problem, plan in curriculum.training]
    return len(texts) / (time.perf_counter() - began), curriculum
