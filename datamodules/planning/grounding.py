"""Ground actions over states that are integers, with one bit for each atom that can change."""

import random
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from itertools import accumulate
from typing import NamedTuple

from datamodules.errors import InputError, setting
from datamodules.planning.formulas import ALWAYS, NEVER, Atom, Condition, bind, holds
from datamodules.planning.problem import Plan, Problem, Schema

MAX_GROUNDING = 1_000_000
REMEMBERED_STATES = 2**13


class Check(NamedTuple):
    """A ground condition on the bits of a state."""

    needs: int = 0
    forbids: int = 0
    parts: tuple["Check", ...] = ()
    any_of: bool = False

    def passes(self, state: int) -> bool:
        needs, forbids, parts, any_of = self
        if any_of:
            return bool(state & needs or ~state & forbids) or any(part.passes(state) for part in parts)
        return state & needs == needs and not state & forbids and all(part.passes(state) for part in parts)


class Action(NamedTuple):
    """A ground action. Its STRIPS part is in plain masks, which is all that most actions need."""

    atom: Atom
    needs: int
    forbids: int
    adds: int
    deletes: int
    disjunctions: tuple[Check, ...]
    conditional: tuple[tuple[Check, int, int], ...]  # what each of these effects asks for, adds and deletes

    @property
    def changes(self) -> int:
        """The atoms that it may add or delete."""
        changes = self.adds | self.deletes
        for _, adds, deletes in self.conditional:
            changes |= adds | deletes
        return changes


class World:
    """What all problems with the same objects and unchanging facts share. It has every action that those allow.

    Args:
        shared: Such a problem, with only the unchanging facts in its initial state.
        limit: The most bindings to try.
    """

    def __init__(self, shared: Problem, limit: int) -> None:
        self.domain = shared.domain
        self.facts = shared.init
        self.bits: dict[Atom, int] = {}
        self._members = cache(shared.members)
        self._trials_left = self._limit = limit
        grounded = (action for schema in self.domain.schemas.values() for action in self._ground(schema))
        self.actions = [action for action in grounded if not shared.unpriced(action.atom)]
        self.successors = lru_cache(REMEMBERED_STATES)(self._successors)

    def check(self, condition: Condition) -> Check:
        """Return the check of a ground condition."""
        return self._compile(condition.given(self.facts, self.domain.fluents))

    def encode(self, atoms: Iterable[Atom]) -> int:
        """Return the state, as a bit mask, in which these atoms hold. Only atoms that can change have a bit."""
        state = 0
        for atom in atoms:
            if atom[0] in self.domain.fluents:
                state |= self.bits.get(atom) or self.bits.setdefault(atom, 1 << len(self.bits))
        return state

    def decode(self, state: int) -> list[Atom]:
        return sorted(atom for atom, bit in self.bits.items() if state & bit)

    def replay(self, state: int, plan: Plan) -> list[int]:
        """Return the states that a valid plan passes, from `state` itself on."""
        return list(accumulate(plan, lambda state, action: dict(self.successors(state))[action], initial=state))

    def wander(self, state: int, steps: int, rng: random.Random, *, revisit: bool = True) -> list[tuple[Atom, int]]:
        """Walk at random, and return each action with the state that follows it.

        Without `revisit` it goes only to new states. A dead end stops it early.
        """
        seen = {state}
        path = []
        for _ in range(steps):
            moves = self.successors(state)
            if not (moves := moves if revisit else tuple(move for move in moves if move[1] not in seen)):
                break
            path.append(rng.choice(moves))
            seen.add(state := path[-1][1])
        return path

    def _successors(self, state: int) -> tuple[tuple[Atom, int], ...]:
        successors = []
        for atom, needs, forbids, adds, deletes, disjunctions, conditional in self.actions:
            if state & needs != needs or state & forbids:
                continue
            if disjunctions and not all(part.passes(state) for part in disjunctions):
                continue
            for check, further_adds, further_deletes in conditional:
                if check.passes(state):
                    adds |= further_adds
                    deletes |= further_deletes
            successors.append((atom, state & ~deletes | adds))
        return tuple(successors)

    def _compile(self, condition: Condition) -> Check:
        parts = tuple(map(self._compile, condition.parts))
        return Check(self.encode(condition.needs), self.encode(condition.forbids), parts, condition.any_of)

    def _ground(self, schema: Schema) -> Iterator[Action]:
        """Yield a schema's actions, but for those that the unchanging facts rule out."""
        fluents = self.domain.fluents
        quantified = schema.count_quantified(self._members)
        for values in self._bindings(schema):
            self._spend(quantified, schema)
            precondition = schema.precondition.ground(values, self._members).given(self.facts, fluents)
            if precondition == NEVER:
                continue
            needs, forbids, disjunctions, _ = self._compile(precondition.as_conjunction())
            adds = deletes = 0
            conditional = []
            for effect in schema.effect.ground(values, self._members):
                condition = effect.condition.given(self.facts, fluents)
                if condition == ALWAYS:
                    adds |= self.encode(effect.adds)
                    deletes |= self.encode(effect.deletes)
                elif condition != NEVER:
                    check = self._compile(condition)
                    conditional.append((check, self.encode(effect.adds), self.encode(effect.deletes)))
            atom = (schema.name, *values.values())
            yield Action(atom, needs, forbids, adds, deletes, disjunctions, tuple(conditional))

    def _spend(self, trials: int, schema: Schema) -> None:
        self._trials_left -= trials
        if self._trials_left < 0:
            raise InputError(
                f"Grounding {schema.name} tries over {self._limit:,} bindings. Raise {setting('data.max_grounding')}."
            )

    def _bindings(self, schema: Schema) -> Iterator[dict[str, str]]:
        """Yield the bindings of a schema's variables that meet its unchanging preconditions.

        Each of those is tested as soon as its last variable is bound.
        """
        variables = list(schema.parameters)
        tests = defaultdict(list)
        for wanted, atoms in ((True, schema.precondition.needs), (False, schema.precondition.forbids)):
            for atom in atoms:
                if atom[0] not in self.domain.fluents:
                    positions = [number for number, variable in enumerate(variables, 1) if variable in atom]
                    tests[max(positions, default=0)].append((atom, wanted))
        options = list(map(self._members, schema.parameters.values()))

        def extend(values: dict[str, str]) -> Iterator[dict[str, str]]:
            self._spend(1, schema)
            if any(holds(bind([atom], values)[0], self.facts) != wanted for atom, wanted in tests[len(values)]):
                return
            if len(values) == len(variables):
                yield values
                return
            for name in options[len(values)]:
                yield from extend(values | {variables[len(values)]: name})

        return extend({})


_world = lru_cache(64)(World)


def ground(problem: Problem, limit: int = MAX_GROUNDING) -> World:
    """Bind a problem's action schemas to its objects. More than `limit` bindings are refused."""
    fluents = problem.domain.fluents
    facts = frozenset(atom for atom in problem.init if atom[0] not in fluents)
    return _world(Problem(problem.domain, problem.objects, facts, prices=problem.prices), limit)
