"""The atoms that each action of a plan depends on, which short State-CoT writes before it."""

from collections.abc import Iterator

from datamodules.planning.formulas import Atom
from datamodules.planning.problem import Plan, Problem
from datamodules.planning.validation import apply


def dependencies(problem: Problem, plan: Plan) -> Iterator[tuple[list[Atom], list[Atom]]]:
    """Yield, for each action, the unmet goal atoms and the true atoms that explain it.

    The true atoms are the changing preconditions of the next action, which is why this one is taken, and its own. The
    goal atoms are those on an object that comes first in any of them. What explained the action before, or was made
    true by it, is still in view and is left out. So after the first action, its own preconditions always are.
    """
    state = problem.init
    in_view: set[Atom] = set()
    for place, action in enumerate(plan):
        needed = [atom for step in reversed(plan[place : place + 2]) for atom in _changing_needs(problem, step)]
        holding = [atom for atom in dict.fromkeys(needed) if atom in state]
        subjects = {atom[1] for atom in holding}
        goals = [atom for atom in sorted(problem.goal - state) if atom[1:2] and atom[1] in subjects]
        yield [atom for atom in goals if atom not in in_view], [atom for atom in holding if atom not in in_view]
        after = apply(problem, state, action)
        in_view = {*goals, *holding, *(after - state)}
        state = after


def _changing_needs(problem: Problem, action: Atom) -> list[Atom]:
    schema = problem.domain.schemas[action[0]]
    precondition = schema.precondition.ground(schema.values(action), problem.members)
    return [atom for atom in precondition.needs if atom[0] in problem.domain.fluents and len(atom) > 1]
