"""Random walks, and the problems that they solve."""

import random
from dataclasses import replace

from datamodules.planning.grounding import World
from datamodules.planning.problem import Plan, Problem


def walk(
    problem: Problem, world: World, steps: int, rng: random.Random, *, revisit: bool
) -> tuple[Problem, Plan] | None:
    """Walk at random for up to `steps` from a problem's start, and return the walk as a problem with its plan.

    Without `revisit` this is RW++.

    The new goal is a random part of the last state, in the predicates of the problem's own goal, with at least one
    atom that was false at the start. None if there is no such atom.
    """
    if not (path := world.wander(world.encode(problem.init), steps, rng, revisit=revisit)):
        return None
    plan, states = zip(*path, strict=True)
    wanted = problem.goal.union(*(part.atoms() for part in problem.alternatives))
    predicates = {atom[0] for atom in wanted} & world.domain.fluents or world.domain.fluents
    atoms = [atom for atom in world.decode(states[-1]) if atom[0] in predicates]
    if not (new := [atom for atom in atoms if atom not in problem.init]):
        return None
    goal = frozenset([rng.choice(new), *(atom for atom in atoms if rng.random() < 0.75)])
    return replace(problem, goal=goal, unwanted=frozenset(), alternatives=()), plan
