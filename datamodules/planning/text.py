"""Problems and plans as a language model reads and writes them.

    init: clear a, handempty, on a b, ontable b
    goal: on b a
    plan:
    unstack a b
    state: clear b, holding a, ontable b

A `state:` line follows each action only under State-CoT, and lists the atoms that can change. Under short State-CoT, a
`goal:` and a `state:` line may precede an action, with only the atoms that it depends on.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Literal

from datamodules.planning.dependencies import dependencies
from datamodules.planning.formulas import Atom
from datamodules.planning.problem import Plan, Problem
from datamodules.planning.scope import NAME
from datamodules.planning.validation import apply

StateCoT = bool | Literal["short"]
STATE = "state:"
GOAL = "goal:"
_ACTION = re.compile(rf"{NAME.pattern}( {NAME.pattern})*")


def write_prompt(problem: Problem) -> str:
    """Write a problem as the model's prompt. Objects are listed only where the atoms do not say all about them."""
    named = {term for atom in problem.init for term in atom[1:]}
    objects = [(kind, name) for name, kind in problem.objects if kind != "object" or name not in named]
    goal = [*sorted(problem.goal), *(("not", *atom) for atom in sorted(problem.unwanted))]
    goal += [(str(part),) for part in problem.alternatives]
    opening = f"objects: {_listed(objects)}\n" if objects else ""
    costs = f"costs: {_listed(problem.price_atoms)}\n" if problem.prices else ""
    return f"{opening}init: {_listed(sorted(problem.init))}\n{costs}goal: {_listed(goal)}\nplan:\n"


def write_plan(problem: Problem, plan: Plan, state_cot: StateCoT = False) -> str:
    """Write a plan as the model's completion, with State-CoT's notes if asked."""
    lines: Iterable[str] = map(" ".join, plan)
    if state_cot:
        lines = _with_short_notes(problem, plan) if state_cot == "short" else _with_states(problem, plan)
    return "".join(f"{line}\n" for line in lines)


def _with_states(problem: Problem, plan: Plan) -> Iterator[str]:
    state = problem.init
    for action in plan:
        state = apply(problem, state, action)
        yield " ".join(action)
        yield f"{STATE} {_listed(sorted(atom for atom in state if atom[0] in problem.domain.fluents))}"


def _with_short_notes(problem: Problem, plan: Plan) -> Iterator[str]:
    for action, (goals, holding) in zip(plan, dependencies(problem, plan), strict=True):
        yield from (f"{label} {_listed(atoms)}" for label, atoms in ((GOAL, goals), (STATE, holding)) if atoms)
        yield " ".join(action)


def read_plan(text: str) -> list[Atom | str]:
    """Parse a plan into each line's action, or the line itself if it is none.

    States and goals are the model's own notes, and are passed over.
    """
    lines = [" ".join(line.split()) for line in text.lower().splitlines()]
    steps = [line for line in lines if line and not line.startswith((STATE, GOAL))]
    return [tuple(line.split()) if _ACTION.fullmatch(line) else line for line in steps]


def _listed(atoms: Iterable[Atom]) -> str:
    return ", ".join(map(" ".join, atoms))
