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

from datamodules.planning.strips import Atom, Plan, Problem
from datamodules.planning.validation import apply

STATE = "state:"
_ACTION = re.compile(r"[a-z][\w-]*( [a-z][\w-]*)*")


def write_prompt(problem: Problem) -> str:
    """Write a problem as the model's prompt. Objects are listed only where the atoms do not say all about them."""
    named = {term for atom in problem.init for term in atom[1:]}
    objects = [(kind, name) for name, kind in problem.objects if kind != "object" or name not in named]
    goal = [*sorted(problem.goal), *(("not", *atom) for atom in sorted(problem.unwanted))]
    opening = f"objects: {_listed(objects)}\n" if objects else ""
    return f"{opening}init: {_listed(sorted(problem.init))}\ngoal: {_listed(goal)}\nplan:\n"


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
