"""Making training data on one core, against a call of Fast Downward's driver for each problem."""

import time
from typing import Any

from datamodules.planning.curriculum import Curriculum, Plans
from datamodules.planning.fast_downward import run_fast_downward
from datamodules.planning.text import write_plan, write_prompt


def planning(plans: int = 10_000, driven: int = 40) -> dict[str, Any]:
    """Draw, solve or walk, rename and write out Blocksworld problems of 3 to 5 blocks.

    Args:
        plans: How many of each kind.
        driven: How many of the same problems Fast Downward solves.
    """

    def make(kind: Plans) -> tuple[float, Curriculum]:
        began, data = time.perf_counter(), Curriculum(plans=kind, counts=(plans, 0, 0, 0), walk_steps=(20, 20))
        texts = [write_prompt(problem) + write_plan(problem, plan) for problem, plan in data.training]
        return len(texts) / (time.perf_counter() - began), data

    (optimal, data), (walks, _), (walks_pp, _) = make("optimal"), make("random_walk"), make("random_walk_pp")
    began = time.perf_counter()
    for problem, plan in data.training[:driven]:
        if len(run_fast_downward(problem, 60, cache=None) or ()) != len(plan):
            raise RuntimeError(f"Fast Downward disagrees on the length for {problem}")
    driver = driven / (time.perf_counter() - began)
    rates = {"optimal": optimal, "random_walk": walks, "random_walk_pp": walks_pp, "fast_downward": driver}
    return {f"{name}_per_second": round(rate, 1) for name, rate in rates.items()} | {
        "ratio": round(optimal / driver, 1)
    }
