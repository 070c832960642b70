"""Domains and problems, in lower case. An action, like an atom, is its name followed by its arguments."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import cached_property

from datamodules.planning.formulas import Atom, Condition, Effect, Members, bind, count_bindings, to_pddl

Plan = tuple[Atom, ...]
TOTAL_COST = "total-cost"


@dataclass(frozen=True)
class Schema:
    """An action over variables."""

    name: str
    parameters: dict[str, frozenset[str]]  # each variable's possible types
    precondition: Condition  # a conjunction
    effect: Effect
    fixed_cost: Decimal = Decimal(0)
    cost_terms: tuple[Atom, ...] = ()  # functions whose values are added to that

    def values(self, action: Atom) -> dict[str, str]:
        """Return the object that an action gives each parameter."""
        return dict(zip(self.parameters, action[1:], strict=True))

    def count_quantified(self, members: Members) -> int:
        """Return how many bindings the quantifiers of one of its actions have."""
        return count_bindings(self.precondition, members) + count_bindings(self.effect, members)


@dataclass(frozen=True, eq=False)
class Domain:
    """The types, predicates and actions that problems share."""

    name: str
    ancestors: dict[str, frozenset[str]]  # of each type, with itself and `object`
    constants: dict[str, str]  # each one's type
    arities: dict[str, int]  # of each predicate
    functions: dict[str, int]  # likewise
    schemas: dict[str, Schema]
    text: str = field(repr=False)

    @cached_property
    def fluents(self) -> frozenset[str]:
        """The predicates that some action changes."""
        return frozenset(atom[0] for schema in self.schemas.values() for atom in schema.effect.atoms())

    def fits(self, kind: str, allowed: frozenset[str]) -> bool:
        return not allowed.isdisjoint(self.ancestors[kind])


@dataclass(frozen=True)
class Problem:
    """Objects, an initial state and a goal. Problems that differ only in `name` and `given_names` are equal."""

    domain: Domain
    objects: tuple[tuple[str, str], ...]  # sorted names with their types, without the domain's constants
    init: frozenset[Atom]
    goal: frozenset[Atom] = frozenset()
    unwanted: frozenset[Atom] = frozenset()  # the goal's negative part
    alternatives: tuple[Condition, ...] = ()  # its ground disjunctions, sorted
    prices: tuple[tuple[Atom, Decimal], ...] = ()  # the values of the cost functions, sorted
    has_costs: bool = False  # without PDDL's `:metric`, each action costs 1
    name: str = field(default="problem", compare=False)
    given_names: Mapping[str, str] = field(default_factory=dict, compare=False)  # by canonical name, if it has those

    @property
    def types(self) -> dict[str, str]:
        return self.domain.constants | dict(self.objects)

    @property
    def goal_condition(self) -> Condition:
        return Condition(tuple(sorted(self.goal)), tuple(sorted(self.unwanted)), self.alternatives)

    @property
    def price_atoms(self) -> list[Atom]:
        """Each price as its function's name, the arguments, and the value."""
        return [(*term, f"{price:f}") for term, price in self.prices]

    def members(self, allowed: frozenset[str]) -> list[str]:
        """Return the objects and constants that have any of these types."""
        return [name for name, kind in self.types.items() if self.domain.fits(kind, allowed)]

    def unpriced(self, action: Atom) -> list[Atom]:
        """Return the terms of an action's cost that have no value. An action with any is never applicable."""
        schema = self.domain.schemas[action[0]]
        return [term for term in bind(schema.cost_terms, schema.values(action)) if term not in self._price_of]

    def cost(self, plan: Plan) -> Decimal:
        """Return what applicable actions cost together."""
        if not self.has_costs:
            return Decimal(len(plan))
        total = Decimal(0)
        for action in plan:
            schema = self.domain.schemas[action[0]]
            total += schema.fixed_cost
            total += sum(self._price_of[term] for term in bind(schema.cost_terms, schema.values(action)))
        return total

    def renamed(self, names: Mapping[str, str]) -> "Problem":
        init, goal, unwanted = (frozenset(bind(atoms, names)) for atoms in (self.init, self.goal, self.unwanted))
        return replace(
            self,
            objects=tuple(sorted((names.get(name, name), kind) for name, kind in self.objects)),
            init=init,
            goal=goal,
            unwanted=unwanted,
            alternatives=tuple(sorted(part.renamed(names) for part in self.alternatives)),
            prices=tuple(sorted((bind([term], names)[0], price) for term, price in self.prices)),
        )

    def to_pddl(self) -> str:
        typed = [f"{name} - {kind}" for name, kind in self.objects if kind != "object"]
        objects = " ".join([*typed, *(name for name, kind in self.objects if kind == "object")])
        init = [*map(to_pddl, sorted(self.init)), *(f"(= {to_pddl(term)} {price:f})" for term, price in self.prices)]
        init += [f"(= ({TOTAL_COST}) 0)"] if TOTAL_COST in self.domain.functions else []
        metric = f"\n  (:metric minimize ({TOTAL_COST}))" if self.has_costs else ""
        return (
            f"(define (problem p)\n  (:domain {self.domain.name})\n  (:objects {objects})\n"
            f"  (:init {' '.join(init)})\n  (:goal {self.goal_condition}){metric})\n"
        )

    @cached_property
    def _price_of(self) -> dict[Atom, Decimal]:
        return dict(self.prices)
