"""The atoms that each action of a plan depends on, which short State-CoT writes before it."""

from collections.abc import Iterator

from datamodules.planning.formulas import Atom
from datamodules.planning.problem import Plan, Problem
from datamodules.planning.validation import apply


def dependencies(problem: Problem, plan: Plan) -> Iterator[tuple[list[Atom], list[Atom]]]:
    """Yield, for each action, the unmet goal atoms and the true atoms that explain it.

    The true atoms are its changing preconditions, and those of the next action if this one is taken to enable it. The
    goal atoms are those on an object that comes first in any of them, and that object's true atoms lead. What
    explained the action before, or was made true by it, is still in view and is left out.
    """
    state = problem.init
    in_view: set[Atom] = set()
    needs = [_changing_needs(problem, action) for action in plan]
    for action, own_needs, next_needs in zip(plan, needs, [*needs[1:], []], strict=False):
        after = apply(problem, state, action)
        enables_next = not (after - state).isdisjoint(next_needs)
        needed = [*next_needs, *own_needs] if enables_next else own_needs
        holding = [atom for atom in dict.fromkeys(needed) if atom in state]
        subjects = {atom[1] for atom in holding}
        goals = [atom for atom in sorted(problem.goal - state) if atom[1:2] and atom[1] in subjects]
        holding.sort(key=lambda atom: all(atom[1] != goal[1] for goal in goals))
        yield [atom for atom in goals if atom not in in_view], [atom for atom in holding if atom not in in_view]
        in_view = {*goals, *holding, *(after - state)}
        state = after


def _changing_needs(problem: Problem, action: Atom) -> list[Atom]:
    schema = problem.domain.schemas[action[0]]
    precondition = schema.precondition.ground(schema.values(action), problem.members)
    return [atom for atom in precondition.needs if atom[0] in problem.domain.fluents and len(atom) > 1]
