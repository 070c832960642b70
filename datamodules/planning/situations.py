"""A point in a plan, with the actions and atoms that hold there and some that do not: what ranking and probes ask."""

import random
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from datamodules.batching import ChatFormat
from datamodules.planning.curriculum import Curriculum
from datamodules.planning.formulas import Atom
from datamodules.planning.problem import Problem
from datamodules.planning.search import TooLarge, optimal_plan
from datamodules.planning.text import STATE, write_plan, write_prompt
from datamodules.planning.walks import walk
from datamodules.probing import ProbeSet

INVALID_ACTIONS = 32
PROBED_ACTIONS = 2
VALIDITY = "validity"


@dataclass(frozen=True)
class Situation:
    """A state part way through a plan, with the actions and atoms that are valid and invalid there."""

    problem: Problem
    text: str  # the prompt and a partial plan
    valid: list[Atom]
    invalid: list[Atom]  # of the right types, and with their unchanging preconditions met
    true: list[Atom]
    false: list[Atom]


def draw_situation(problem: Problem, curriculum: Curriculum) -> Situation:
    """Draw a state part way through an optimal plan, whatever was trained on.

    Beyond the reach of the built-in search, it comes from a walk.
    """
    rng = random.Random(f"{curriculum.seed}/{write_prompt(problem)}")
    world = curriculum.world(problem)
    plan = None
    with suppress(TooLarge):
        plan = optimal_plan(problem, world, curriculum.max_states)
    plan = plan or (walk(problem, world, curriculum.walk_steps[1], rng, revisit=False) or (problem, ()))[1]
    plan = plan[: rng.randrange(len(plan) or 1)]
    state = world.replay(world.encode(problem.init), plan)[-1]
    valid = [action for action, _ in world.successors(state)]
    possible = 0
    # What names one object twice is nearly always false, and would be told by its words.
    invalid = [action.atom for action in world.actions if action.atom not in valid and _distinct(action.atom)]
    for ground_action in world.actions:
        possible |= ground_action.changes
    false = list(filter(_distinct, world.decode(possible & ~state)))
    valid = list(filter(_distinct, valid))
    true = world.decode(state)
    valid, invalid, true, false = (rng.sample(pool, len(pool)) for pool in (valid, invalid, true, false))
    text = write_prompt(problem) + write_plan(problem, plan, curriculum.state_cot or False)
    return Situation(problem, text, valid, invalid[:INVALID_ACTIONS], true, false)


def label_situations(fitted: Sequence[Situation], scored: Sequence[Situation], chat: ChatFormat) -> ProbeSet | None:
    """Return the probe data for situations.

    Each example is a situation followed by a candidate, read at the candidate's last token.

    A situation gives as many invalid actions as valid ones, and for each predicate one true atom and one false, as
    far as it has them. With no `scored` situations, a split is drawn.
    """
    rows = []  # the situation's number, the candidate, its label and its class
    situations = [*fitted, *scored]
    for index, situation in enumerate(situations):
        for pair in zip(situation.valid[:PROBED_ACTIONS], situation.invalid, strict=False):
            rows += [
                (index, " ".join(action), VALIDITY, truth) for action, truth in zip(pair, (True, False), strict=True)
            ]
        for truth, atoms in ((True, situation.true), (False, situation.false)):
            for predicate, atom in sorted({atom[0]: atom for atom in atoms}.items()):
                rows.append((index, f"{STATE} {' '.join(atom)}", predicate, truth))
    data = ProbeSet(
        examples=range(len(rows) or 1),
        groups=[write_prompt(situations[situation_index].problem) for situation_index, *_ in rows] or None,
        held_out=[situation_index >= len(fitted) for situation_index, *_ in rows] if scored and rows else None,
    )
    if len(set(data.group_names())) < 2:
        return None
    [held_out] = data.splits()
    sides = [{row[2:] for row, held in zip(rows, held_out, strict=True) if held == side} for side in (False, True)]
    names = sorted({name for name, _ in sides[1] if {(name, True), (name, False)} <= sides[0]})
    if not names:
        return None
    texts = [situations[situation_index].text + candidate for situation_index, candidate, *_ in rows]
    return ProbeSet(
        examples=[tokens.ids for tokens in chat.tokenize(texts, add_special_tokens=True)],
        labels={name: [truth if label == name else None for *_, label, truth in rows] for name in names},
        groups=data.groups,
        texts=[candidate for _, candidate, *_ in rows],
        held_out=held_out.tolist(),
    )


def _distinct(atom: Atom) -> bool:
    return len(set(atom[1:])) == len(atom) - 1
