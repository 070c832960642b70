"""A point in a plan, with the actions and atoms that hold there and some that do not: what ranking and probes ask."""

import random
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from datamodules.batching import ChatFormat
from datamodules.planning.curriculum import Curriculum
from datamodules.planning.search import TooLarge, shortest_plan
from datamodules.planning.strips import Atom, Problem
from datamodules.planning.text import STATE, write_plan, write_prompt
from datamodules.planning.walks import walk
from datamodules.probing import ProbeSet

INVALID_ACTIONS = 32
PROBED_ACTIONS = 2
VALIDITY = "validity"


@dataclass(frozen=True)
class Situation:
    problem: Problem
    text: str  # the prompt and a partial plan
    valid: list[Atom]
    invalid: list[Atom]  # of the right types, and with their unchanging preconditions met
    true: list[Atom]
    false: list[Atom]


def draw_situation(problem: Problem, curriculum: Curriculum) -> Situation:
    """Part way through an optimal plan, whatever was trained on; or through a walk, beyond the built-in search."""
    rng = random.Random(f"{curriculum.seed}/{write_prompt(problem)}")
    world = curriculum.world(problem)
    plan = None
    with suppress(TooLarge):
        plan = shortest_plan(problem, world, curriculum.max_states)
    plan = plan or (walk(problem, world, curriculum.walk_steps[1], rng, revisit=False) or (problem, ()))[1]
    plan = plan[: rng.randrange(len(plan) or 1)]
    state = world.replay(world.encode(problem.init), plan)[-1]
    valid = [action for action, _ in world.successors(state)]
    possible = 0
    # What names one object twice is nearly always false, and would be told by its words.
    invalid = [each.atom for each in world.actions if each.atom not in valid and _distinct(each.atom)]
    for each in world.actions:
        possible |= each.adds | each.deletes
    false = list(filter(_distinct, world.decode(possible & ~state)))
    valid = list(filter(_distinct, valid))
    true = world.decode(state)
    valid, invalid, true, false = (rng.sample(own, len(own)) for own in (valid, invalid, true, false))
    text = write_prompt(problem) + write_plan(problem, plan, bool(curriculum.state_cot))
    return Situation(problem, text, valid, invalid[:INVALID_ACTIONS], true, false)


def label_situations(fitted: Sequence[Situation], scored: Sequence[Situation], chat: ChatFormat) -> ProbeSet | None:
    """Each example is a situation followed by a candidate, read at the candidate's last token.

    A situation gives as many invalid actions as valid ones, and for each predicate one true atom and one false, as
    far as it has them. With no `scored` situations, a split is drawn.
    """
    rows = []  # the situation's number, the candidate, its label and its class
    situations = [*fitted, *scored]
    for n, each in enumerate(situations):
        for pair in zip(each.valid[:PROBED_ACTIONS], each.invalid, strict=False):
            rows += [(n, " ".join(action), VALIDITY, truth) for action, truth in zip(pair, (True, False), strict=True)]
        for truth, atoms in ((True, each.true), (False, each.false)):
            for predicate, atom in sorted({atom[0]: atom for atom in atoms}.items()):
                rows.append((n, f"{STATE} {' '.join(atom)}", predicate, truth))
    data = ProbeSet(
        examples=rows or [None],
        groups=[write_prompt(situations[n].problem) for n, *_ in rows] or None,
        held_out=[n >= len(fitted) for n, *_ in rows] if scored and rows else None,
    )
    if len(set(data.group_names())) < 2:
        return None
    [held_out] = data.splits()
    sides = [{row[2:] for row, held in zip(rows, held_out, strict=True) if held == side} for side in (False, True)]
    names = sorted({name for name, _ in sides[1] if {(name, True), (name, False)} <= sides[0]})
    if not names:
        return None
    texts = [situations[n].text + candidate for n, candidate, *_ in rows]
    return ProbeSet(
        examples=[tokens.ids for tokens in chat.tokenize(texts, add_special_tokens=True)],
        labels={name: [truth if label == name else None for *_, label, truth in rows] for name in names},
        groups=data.groups,
        texts=[candidate for _, candidate, *_ in rows],
        held_out=held_out.tolist(),
    )


def _distinct(atom: Atom) -> bool:
    return len(set(atom[1:])) == len(atom) - 1
