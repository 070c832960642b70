"""Ground actions over states that are integers, with one bit for each atom that can change."""

import random
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from datamodules.errors import InputError, setting
from datamodules.planning.strips import Atom, Domain, Plan, Problem, Schema, bind, holds

MAX_GROUNDING = 1_000_000
REMEMBERED_STATES = 2**13


class Action(NamedTuple):
    atom: Atom
    needs: int
    forbids: int
    adds: int
    deletes: int


class World:
    """What all problems with the same objects and unchanging facts share. It has every action that those allow."""

    def __init__(
        self, domain: Domain, objects: tuple[tuple[str, str], ...], facts: frozenset[Atom], limit: int
    ) -> None:
        self.domain = domain
        self.facts = facts
        self._types = domain.constants | dict(objects)
        self.bits: dict[Atom, int] = {}
        self._trials_left = self._limit = limit
        self.actions = [
            self._ground(schema, values) for schema in domain.schemas.values() for values in self._bindings(schema)
        ]
        self.successors = lru_cache(REMEMBERED_STATES)(self._successors)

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
        return tuple(
            (atom, state & ~deletes | adds)
            for atom, needs, forbids, adds, deletes in self.actions
            if state & needs == needs and not state & forbids
        )

    def _ground(self, schema: Schema, values: dict[str, str]) -> Action:
        parts = (
            self.encode(bind(atoms, values)) for atoms in (schema.needs, schema.forbids, schema.adds, schema.deletes)
        )
        return Action((schema.name, *values.values()), *parts)

    def _bindings(self, schema: Schema) -> Iterator[dict[str, str]]:
        """Yield the bindings of a schema's variables that meet its unchanging preconditions.

        Each of those is tested as soon as its last variable is bound.
        """
        variables = list(schema.parameters)
        tests = defaultdict(list)
        for wanted, atoms in ((True, schema.needs), (False, schema.forbids)):
            for atom in atoms:
                if atom[0] not in self.domain.fluents:
                    tests[
                        max((number for number, variable in enumerate(variables, 1) if variable in atom), default=0)
                    ].append((atom, wanted))
        options = [
            [name for name, kind in self._types.items() if self.domain.fits(kind, allowed)]
            for allowed in schema.parameters.values()
        ]

        def extend(values: dict[str, str]) -> Iterator[dict[str, str]]:
            self._trials_left -= 1
            if self._trials_left < 0:
                raise InputError(
                    f"Grounding {schema.name} tries over {self._limit:,} bindings. Raise "
                    f"{setting('data.max_grounding')}."
                )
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
    return _world(
        problem.domain, problem.objects, frozenset(atom for atom in problem.init if atom[0] not in fluents), limit
    )
