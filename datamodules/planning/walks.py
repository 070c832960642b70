"""Random walks, and the problems that they solve."""

import random
from dataclasses import replace

from datamodules.planning.grounding import World
from datamodules.planning.strips import Plan, Problem


def walk(
    problem: Problem, world: World, steps: int, rng: random.Random, *, revisit: bool
) -> tuple[Problem, Plan] | None:
    """Up to `steps` uniform choices from the problem's start; without `revisit`, among states not yet seen (RW++).

    A dead end stops it early. The new goal is a random part of the last state, in the predicates of the problem's own
    goal, with at least one atom that was false at the start. None if there is no such atom.
    """
    start = state = world.encode(problem.init)
    seen, plan = {start}, []
    for _ in range(steps):
        moves = world.successors(state)
        if not (moves := moves if revisit else tuple(move for move in moves if move[1] not in seen)):
            break
        action, state = rng.choice(moves)
        plan.append(action)
        seen.add(state)
    predicates = {atom[0] for atom in problem.goal} & world.domain.fluents or world.domain.fluents
    atoms = [atom for atom in world.decode(state) if atom[0] in predicates]
    if not (new := [atom for atom in atoms if atom not in problem.init]):
        return None
    goal = frozenset([rng.choice(new), *(atom for atom in atoms if rng.random() < 0.75)])
    return replace(problem, goal=goal, unwanted=frozenset()), tuple(plan)
