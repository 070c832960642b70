"""Problems and plans as a language model reads and writes them.

    init: clear a, handempty, on a b, ontable b
    goal: on b a
    plan:
    unstack a b
    state: clear b, holding a, ontable b

A `state:` line follows each action only under State-CoT, and lists the atoms that can change.
"""

import re
from collections.abc import Iterable

from datamodules.planning.formulas import Atom
from datamodules.planning.problem import Plan, Problem
from datamodules.planning.scope import NAME
from datamodules.planning.validation import apply

STATE = "state:"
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


def write_plan(problem: Problem, plan: Plan, state_cot: bool = False) -> str:
    """Write a plan as the model's completion, with State-CoT's notes if asked."""
    lines = []
    state = problem.init
    for action in plan:
        lines.append(" ".join(action))
        if state_cot:
            state = apply(problem, state, action)
            lines.append(f"{STATE} {_listed(sorted(atom for atom in state if atom[0] in problem.domain.fluents))}")
    return "".join(f"{line}\n" for line in lines)


def read_plan(text: str) -> list[Atom | str]:
    """Parse a plan into each line's action, or the line itself if it is none.

    States are the model's own notes, and are passed over.
    """
    lines = [" ".join(line.split()) for line in text.lower().splitlines()]
    steps = [line for line in lines if line and not line.startswith(STATE)]
    return [tuple(line.split()) if _ACTION.fullmatch(line) else line for line in steps]


def _listed(atoms: Iterable[Atom]) -> str:
    return ", ".join(map(" ".join, atoms))
