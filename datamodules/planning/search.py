"""Shortest plans for small problems, by breadth-first search."""

from datamodules.planning.grounding import World
from datamodules.planning.strips import Atom, Plan, Problem, holds


class TooLarge(Exception):
    """The search has met its limit, and tells nothing."""


def shortest_plan(problem: Problem, world: World, max_states: int) -> Plan | None:
    """Return a shortest plan, by breadth-first search, or None if there is none.

    Ties go to the first action in the order of names.
    """
    fixed = [
        (atom, atom in problem.goal) for atom in problem.goal | problem.unwanted if atom[0] not in world.domain.fluents
    ]
    if problem.goal & problem.unwanted or any(holds(atom, world.facts) != wanted for atom, wanted in fixed):
        return None
    start, goal, unwanted = map(world.encode, (problem.init, problem.goal, problem.unwanted))
    watched = goal | unwanted
    queue = [start]
    if start & watched == goal:
        return ()
    reached: dict[int, tuple[Atom, int] | None] = {start: None}
    for state in queue:
        for action, after in world.successors(state):
            if after not in reached:
                reached[after] = (action, state)
                if after & watched == goal:
                    return _trace_back(reached, after)
                queue.append(after)
        if len(queue) > max_states:
            raise TooLarge
    return None


def count_states(starts: set[int], world: World, max_states: int) -> int | None:
    """Return how many states are reachable from `starts`, or None if there are more than `max_states`."""
    seen = set(queue := list(starts))
    for state in queue:
        queue += (new := {after for _, after in world.successors(state)} - seen)
        seen |= new
        if len(seen) > max_states:
            return None
    return len(seen)


def _trace_back(reached: dict[int, tuple[Atom, int] | None], state: int) -> Plan:
    plan = []
    while step := reached[state]:
        action, state = step
        plan.append(action)
    return tuple(reversed(plan))
