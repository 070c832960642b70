"""Plans that need not be optimal, for any domain: greedy best-first search with the FF heuristic."""

from collections.abc import Iterator
from heapq import heappop, heappush
from itertools import count

from datamodules.planning.formulas import Atom
from datamodules.planning.grounding import Check, World
from datamodules.planning.problem import Plan, Problem
from datamodules.planning.search import Reached, TooLarge, trace_back

_Relaxed = tuple[Atom, int, int]  # an action, with the atoms that it needs and those that it adds


def greedy_plan(problem: Problem, world: World, max_states: int) -> Plan | None:
    """Return a plan, or None if there is none. Actions' costs are ignored.

    A state is estimated only when it is expanded. Among the successors of equally good states, those by an action of
    the relaxed plan come first.
    """
    goal = world.check(problem.goal_condition)
    relaxed = list(_relax(world))
    start = world.encode(problem.init)
    reached: Reached = {start: None}
    order = count()
    frontier = [(0, False, next(order), start)]
    while frontier:
        if len(reached) > max_states:
            raise TooLarge
        state = heappop(frontier)[-1]
        if goal.passes(state):
            return trace_back(reached, state)
        relaxed_plan = _relaxed_plan(relaxed, state, _necessary(goal))
        if relaxed_plan is None:
            continue
        estimate = len(relaxed_plan) + _count_unmet_beyond_atoms(goal, state)
        for action, after in world.successors(state):
            if after not in reached:
                reached[after] = (action, state)
                heappush(frontier, (estimate, action not in relaxed_plan, next(order), after))
    return None


def without_needless_actions(problem: Problem, world: World, plan: Plan) -> Plan:
    """Shorten a valid plan by action elimination (Nakhost and Müller).

    Each action in turn is left out, with all later ones that then fail. If the goal is still met, they stay out.
    """
    goal = world.check(problem.goal_condition)
    state = world.encode(problem.init)
    kept: list[Atom] = []
    rest = list(plan)
    while rest:
        action, *later = rest
        still_applicable, end = _run_what_applies(world, state, later)
        if goal.passes(end):
            rest = still_applicable
        else:
            kept.append(action)
            state = dict(world.successors(state))[action]
            rest = later
    return tuple(kept)


def _run_what_applies(world: World, state: int, actions: list[Atom]) -> tuple[list[Atom], int]:
    applied = []
    for action in actions:
        if (after := dict(world.successors(state)).get(action)) is not None:
            applied.append(action)
            state = after
    return applied, state


def _relax(world: World) -> Iterator[_Relaxed]:
    """Yield the actions without deletions, negations and disjunctions, and each conditional effect as a further one."""
    for action in world.actions:
        yield action.atom, action.needs, action.adds
        for condition, adds, _ in action.conditional:
            yield action.atom, action.needs | _necessary(condition), adds


def _relaxed_plan(relaxed: list[_Relaxed], state: int, wanted: int) -> set[Atom] | None:
    """Return actions that would add the wanted atoms if nothing were ever deleted. None shows a dead end."""
    achievers = []  # each with the atoms that it was the first to add
    known = state
    while wanted & ~known:
        before = known
        for action, needs, adds in relaxed:
            if adds & ~known and not needs & ~before:
                achievers.append((action, needs, adds & ~known))
                known |= adds
        if known == before:
            return None
    chosen = set()
    for action, needs, first_added in reversed(achievers):
        if first_added & wanted:
            chosen.add(action)
            wanted |= needs
    return chosen


def _necessary(condition: Check) -> int:
    return 0 if condition.any_of else condition.needs


def _count_unmet_beyond_atoms(goal: Check, state: int) -> int:
    """Count the goal's negations and disjunctions that fail, which the relaxed plan does not see."""
    return (state & goal.forbids).bit_count() + sum(not part.passes(state) for part in goal.parts)
