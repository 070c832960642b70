"""Optimal plans for small problems, by blind search."""

from decimal import Decimal
from functools import cache
from heapq import heappop, heappush
from itertools import count

from datamodules.planning.formulas import Atom
from datamodules.planning.grounding import Check, World
from datamodules.planning.problem import Plan, Problem

Reached = dict[int, tuple[Atom, int] | None]  # for each state, the action that led there and the state before


class TooLarge(Exception):
    """The search has met its limit, and tells nothing."""


def optimal_plan(problem: Problem, world: World, max_states: int) -> Plan | None:
    """Return a cheapest plan, or None if there is none.

    Ties go to the shortest, and then to the first action in the order of names.
    """
    goal = world.check(problem.goal_condition)
    if problem.goal & problem.unwanted or goal == Check(any_of=True):  # which nothing passes
        return None
    start = world.encode(problem.init)
    if problem.has_costs:
        return _uniform_cost_search(problem, world, start, goal, max_states)
    return _breadth_first_search(world, start, goal, max_states)


def _breadth_first_search(world: World, start: int, goal: Check, max_states: int) -> Plan | None:
    if goal.passes(start):
        return ()
    necessary = 0 if goal.any_of else goal.needs  # tested first, which spares nearly all states a call
    queue = [start]
    reached: Reached = {start: None}
    for state in queue:
        for action, after in world.successors(state):
            if after not in reached:
                reached[after] = (action, state)
                if after & necessary == necessary and goal.passes(after):
                    return trace_back(reached, after)
                queue.append(after)
        if len(queue) > max_states:
            raise TooLarge
    return None


def _uniform_cost_search(problem: Problem, world: World, start: int, goal: Check, max_states: int) -> Plan | None:
    cost_of = cache(lambda action: problem.cost((action,)))
    order = count()
    best = {start: (Decimal(0), 0)}  # the cost and the length of the best way to each state so far
    reached: Reached = {start: None}
    frontier = [(best[start], next(order), start)]
    while frontier:
        (cost, length), _, state = heappop(frontier)
        if (cost, length) > best[state]:
            continue
        if goal.passes(state):
            return trace_back(reached, state)
        for action, after in world.successors(state):
            way = (cost + cost_of(action), length + 1)
            if after not in best or way < best[after]:
                best[after] = way
                reached[after] = (action, state)
                heappush(frontier, (way, next(order), after))
        if len(best) > max_states:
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


def trace_back(reached: Reached, state: int) -> Plan:
    plan = []
    while step := reached[state]:
        action, state = step
        plan.append(action)
    return tuple(reversed(plan))
