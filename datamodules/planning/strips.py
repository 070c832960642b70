"""Domains and problems, in lower case. An atom or an action is its name followed by its arguments."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

Atom = tuple[str, ...]
Plan = tuple[Atom, ...]


@dataclass(frozen=True)
class Schema:
    """An action over variables. Equality is the predicate `=`. An atom both deleted and added ends up true."""

    name: str
    parameters: dict[str, frozenset[str]]  # each variable's possible types
    needs: tuple[Atom, ...]
    forbids: tuple[Atom, ...]
    adds: tuple[Atom, ...]
    deletes: tuple[Atom, ...]


@dataclass(frozen=True, eq=False)
class Domain:
    """A STRIPS domain."""

    name: str
    parents: dict[str, str]  # of each type but `object`
    constants: dict[str, str]  # each one's type
    arities: dict[str, int]  # of each predicate
    schemas: dict[str, Schema]
    text: str = field(repr=False)

    @cached_property
    def fluents(self) -> frozenset[str]:
        """The predicates that some action changes."""
        return frozenset(atom[0] for schema in self.schemas.values() for atom in (*schema.adds, *schema.deletes))

    def fits(self, kind: str, allowed: frozenset[str]) -> bool:
        return kind in allowed or (kind != "object" and self.fits(self.parents.get(kind, "object"), allowed))


@dataclass(frozen=True)
class Problem:
    """A STRIPS problem: objects, an initial state and a goal. Problems that differ only in `name` are equal."""

    domain: Domain
    objects: tuple[tuple[str, str], ...]  # sorted names with their types, without the domain's constants
    init: frozenset[Atom]
    goal: frozenset[Atom]
    unwanted: frozenset[Atom] = frozenset()  # the goal's negative part
    name: str = field(default="problem", compare=False)

    @property
    def types(self) -> dict[str, str]:
        return self.domain.constants | dict(self.objects)

    def renamed(self, names: Mapping[str, str]) -> "Problem":
        init, goal, unwanted = (frozenset(bind(atoms, names)) for atoms in (self.init, self.goal, self.unwanted))
        objects = tuple(sorted((names.get(name, name), kind) for name, kind in self.objects))
        return replace(self, objects=objects, init=init, goal=goal, unwanted=unwanted)

    def to_pddl(self) -> str:
        typed = [f"{name} - {kind}" for name, kind in self.objects if kind != "object"]
        objects = " ".join([*typed, *(name for name, kind in self.objects if kind == "object")])
        goal = [*map(to_pddl, sorted(self.goal)), *(f"(not {to_pddl(atom)})" for atom in sorted(self.unwanted))]
        return (
            f"(define (problem p)\n  (:domain {self.domain.name})\n  (:objects {objects})\n"
            f"  (:init {' '.join(map(to_pddl, sorted(self.init)))})\n  (:goal (and {' '.join(goal)})))\n"
        )


def bind(atoms: Iterable[Atom], values: Mapping[str, str]) -> tuple[Atom, ...]:
    """Return the atoms with each variable replaced by its value."""
    return tuple((atom[0], *[values.get(term, term) for term in atom[1:]]) for atom in atoms)


def holds(atom: Atom, state: frozenset[Atom]) -> bool:
    return atom[1] == atom[2] if atom[0] == "=" else atom in state


def to_pddl(atom: Atom) -> str:
    return f"({' '.join(atom)})"
