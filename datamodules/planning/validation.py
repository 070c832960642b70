"""Running a plan on sets of atoms, with no grounding, and saying why it fails."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from datamodules.planning.formulas import Atom, to_pddl
from datamodules.planning.problem import Problem

Outcome = Literal["valid", "malformed", "unknown", "inapplicable", "goal_unmet"]


@dataclass(frozen=True)
class Verdict:
    """What simulating a plan has shown."""

    outcome: Outcome
    steps: int  # that ran
    reason: str = ""


def validate(problem: Problem, plan: Iterable[Atom | str]) -> Verdict:
    """Simulate a plan, and return the verdict on it.

    A step that is a string could not be read. An unknown one has a name, an arity or an object that does not fit.
    """
    state = problem.init
    steps = 0
    for action in plan:
        if isinstance(action, str):
            return Verdict("malformed", steps, f"{action[:60]!r} is not an action")
        if fault := _misfit(problem, action):
            return Verdict("unknown", steps, f"{to_pddl(action)}: {fault}")
        schema = problem.domain.schemas[action[0]]
        if unmet := schema.precondition.ground(schema.values(action), problem.members).unmet(state):
            return Verdict("inapplicable", steps, f"{to_pddl(action)} needs {unmet}")
        if unpriced := problem.unpriced(action):
            return Verdict("inapplicable", steps, f"{to_pddl(action)} needs a value for {to_pddl(unpriced[0])}")
        state = apply(problem, state, action)
        steps = steps + 1
    if unmet := problem.goal_condition.unmet(state):
        return Verdict("goal_unmet", steps, f"the goal needs {unmet}")
    return Verdict("valid", steps)


def apply(problem: Problem, state: frozenset[Atom], action: Atom) -> frozenset[Atom]:
    """Return the next state, whether or not the action is applicable."""
    schema = problem.domain.schemas[action[0]]
    effects = schema.effect.ground(schema.values(action), problem.members)
    triggered = [effect for effect in effects if not effect.condition.unmet(state)]
    remaining = state.difference(*(effect.deletes for effect in triggered))
    return remaining.union(*(effect.adds for effect in triggered))


def _misfit(problem: Problem, action: Atom) -> str | None:
    schema = problem.domain.schemas.get(action[0])
    types = problem.types
    if schema is None:
        return "there is no such action"
    if len(action) - 1 != len(schema.parameters):
        return f"it takes {len(schema.parameters)} arguments"
    for name, allowed in zip(action[1:], schema.parameters.values(), strict=True):
        if name not in types:
            return f"there is no object {name}"
        if not problem.domain.fits(types[name], allowed):
            return f"{name} is no {' or '.join(sorted(allowed))}"
    return None
