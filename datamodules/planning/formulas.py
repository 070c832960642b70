"""Atoms, and the conditions and effects that are made of them. An atom is its predicate followed by its arguments."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import prod

Atom = tuple[str, ...]
Variables = tuple[tuple[str, frozenset[str]], ...]  # each with its possible types
Values = Mapping[str, str]  # the object of each variable
Members = Callable[[frozenset[str]], Sequence[str]]  # the objects that have any of some types


@dataclass(frozen=True, order=True)
class Condition:
    """A conjunction, or with `any_of` a disjunction, in which only atoms are negated. Equality is the predicate `=`.

    It ranges over all bindings of its `variables` too, so a conjunction is `forall` and a disjunction is `exists`.
    """

    needs: tuple[Atom, ...] = ()
    forbids: tuple[Atom, ...] = ()
    parts: tuple["Condition", ...] = ()
    any_of: bool = False
    variables: Variables = ()

    @classmethod
    def of(cls, atom: Atom, wanted: bool) -> "Condition":
        """Return the condition that an atom is true, or that it is false."""
        return cls(needs=(atom,)) if wanted else cls(forbids=(atom,))

    @classmethod
    def join(cls, parts: Iterable["Condition"], *, any_of: bool = False, variables: Variables = ()) -> "Condition":
        """Return the conjunction or disjunction of `parts`, with no more nesting than it needs."""
        needs: list[Atom] = []
        forbids: list[Atom] = []
        nested: list[Condition] = []
        for part in parts:
            if part.variables or (part.any_of != any_of and len(part) != 1):
                nested.append(part)
            else:
                needs += part.needs
                forbids += part.forbids
                nested += part.parts
        if len(nested) == 1 and not (needs or forbids or variables):
            return nested[0]
        return cls(tuple(needs), tuple(forbids), tuple(nested), any_of, variables)

    def __len__(self) -> int:
        return len(self.needs) + len(self.forbids) + len(self.parts)

    def __str__(self) -> str:
        """Write a ground condition in PDDL."""
        operands = [*map(to_pddl, self.needs), *(f"(not {to_pddl(atom)})" for atom in self.forbids), *self.parts]
        return f"({' '.join(['or' if self.any_of else 'and', *map(str, operands)])})"

    def as_conjunction(self) -> "Condition":
        """Return the same condition as a conjunction without variables, whose own atoms are therefore necessary."""
        if self.variables or (self.any_of and len(self) != 1):
            return Condition(parts=(self,))
        return replace(self, any_of=False)

    def atoms(self) -> Iterator[Atom]:
        yield from self.needs
        yield from self.forbids
        for part in self.parts:
            yield from part.atoms()

    def ground(self, values: Values, members: Members) -> "Condition":
        """Return this condition without variables. Its quantifiers become conjunctions and disjunctions."""
        parts = []
        for bound in _bindings(self.variables, values, members):
            parts.append(Condition(bind(self.needs, bound), bind(self.forbids, bound), any_of=self.any_of))
            parts += [part.ground(bound, members) for part in self.parts]
        return Condition.join(parts, any_of=self.any_of)

    def renamed(self, names: Mapping[str, str]) -> "Condition":
        """Return a ground condition under other names, and sorted, so that equal ones compare equal."""
        needs, forbids = (tuple(sorted(bind(atoms, names))) for atoms in (self.needs, self.forbids))
        return Condition(needs, forbids, tuple(sorted(part.renamed(names) for part in self.parts)), self.any_of)

    def given(self, facts: frozenset[Atom], fluents: Collection[str]) -> "Condition":
        """Return what is left of a ground condition once the atoms that never change are known."""
        known = [holds(atom, facts) for atom in self.needs if atom[0] not in fluents]
        known += [not holds(atom, facts) for atom in self.forbids if atom[0] not in fluents]
        parts = [part.given(facts, fluents) for part in self.parts]
        if self.any_of and (any(known) or ALWAYS in parts):
            return ALWAYS
        if not self.any_of and (not all(known) or NEVER in parts):
            return NEVER
        needs = tuple(atom for atom in self.needs if atom[0] in fluents)
        forbids = tuple(atom for atom in self.forbids if atom[0] in fluents)
        return Condition.join([Condition(needs, forbids, any_of=self.any_of), *parts], any_of=self.any_of)

    def unmet(self, state: frozenset[Atom]) -> str | None:
        """Return, in PDDL, the first thing that a ground condition asks for in vain. None if the state meets it."""
        failures = [to_pddl(atom) for atom in self.needs if not holds(atom, state)]
        failures += [f"(not {to_pddl(atom)})" for atom in self.forbids if holds(atom, state)]
        failures += filter(None, (part.unmet(state) for part in self.parts))
        if self.any_of:
            return str(self) if len(failures) == len(self) else None
        return next(iter(failures), None)


ALWAYS = Condition()
NEVER = Condition(any_of=True)


@dataclass(frozen=True)
class Effect:
    """What an action changes, for each binding of `variables` that meets `condition` in the state before the action.

    An atom that is both deleted and added ends up true.
    """

    adds: tuple[Atom, ...] = ()
    deletes: tuple[Atom, ...] = ()
    parts: tuple["Effect", ...] = ()
    condition: Condition = ALWAYS
    variables: Variables = ()

    def atoms(self) -> Iterator[Atom]:
        """Yield the atoms that it may change."""
        yield from self.adds
        yield from self.deletes
        for part in self.parts:
            yield from part.atoms()

    def ground(self, values: Values, members: Members, outer: Condition = ALWAYS) -> Iterator["Effect"]:
        """Yield effects without variables or parts that together are this one, under the `outer` condition."""
        for bound in _bindings(self.variables, values, members):
            condition = outer
            if self.condition != ALWAYS:
                condition = Condition.join([outer, self.condition.ground(bound, members)])
            if self.adds or self.deletes:
                yield Effect(bind(self.adds, bound), bind(self.deletes, bound), condition=condition)
            for part in self.parts:
                yield from part.ground(bound, members, condition)


def count_bindings(formula: Condition | Effect, members: Members) -> int:
    """Return how many bindings of quantified variables grounding a formula goes through."""
    inner: list[Condition | Effect] = [*formula.parts]
    if isinstance(formula, Effect):
        inner.append(formula.condition)
    own = prod(len(members(types)) for _, types in formula.variables)
    return own * (bool(formula.variables) + sum(count_bindings(part, members) for part in inner))


def bind(atoms: Iterable[Atom], values: Values) -> tuple[Atom, ...]:
    """Return the atoms with each variable replaced by its value."""
    return tuple((atom[0], *[values.get(term, term) for term in atom[1:]]) for atom in atoms)


def holds(atom: Atom, state: frozenset[Atom]) -> bool:
    return atom[1] == atom[2] if atom[0] == "=" else atom in state


def to_pddl(atom: Atom) -> str:
    return f"({' '.join(atom)})"


def _bindings(variables: Variables, values: Values, members: Members) -> Iterator[Values]:
    """Yield `values` with each binding of further variables, which hide any others of their names."""
    names = [name for name, _ in variables]
    for objects in product(*(members(types) for _, types in variables)):
        yield {**values, **dict(zip(names, objects, strict=True))}
