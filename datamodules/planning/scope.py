"""The names that a part of a PDDL file may use, and its declarations, conditions and effects as read with them."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

from datamodules.planning.forms import Form
from datamodules.planning.formulas import Atom, Condition, Effect, Variables

NAME = re.compile(r"[a-z][\w-]*")


@dataclass(frozen=True)
class Scope:
    """What has been declared at some point of a file."""

    types: Collection[str]
    predicates: Mapping[str, int]  # each one's arity
    functions: Mapping[str, int]
    terms: frozenset[str]  # objects, constants and variables

    def declare(self, form: Form, items: Sequence[Any], prefix: str = "") -> tuple[Variables, "Scope"]:
        """Read a typed list of objects, or with the prefix `?` of variables. Also returns the scope that has them."""
        declared = tuple(read_typed_list(form, items, prefix))
        if unknown := {kind for _, kinds in declared for kind in kinds}.difference(self.types):
            raise form.fault(f"the domain has no type {min(unknown)}")
        return declared, replace(self, terms=self.terms.union(name for name, _ in declared))

    def atom(self, form: Form) -> Atom:
        if form.head == "=" and not all(isinstance(term, str) for term in form):
            raise form.unsupported("numbers other than action costs")
        return self._applied(form, {"=": 2, **self.predicates}, "predicates")

    def function(self, form: Form) -> Atom:
        return self._applied(form, self.functions, "functions")

    def condition(self, form: Form, wanted: bool = True) -> Condition:
        """Read a condition, or its negation if it is not `wanted`."""
        match form:
            case []:
                return Condition(any_of=not wanted)
            case ["not", Form() as negated]:
                return self.condition(negated, not wanted)
            case ["and" | "or", *_]:
                parts = (self.condition(part, wanted) for part in operands(form))
                return Condition.join(parts, any_of=(form.head == "or") == wanted)
            case ["imply", Form() as premise, Form() as conclusion]:
                either = [self.condition(premise, not wanted), self.condition(conclusion, wanted)]
                return Condition.join(either, any_of=wanted)
            case ["forall" | "exists", Form() as declared, Form() as body]:
                variables, inner = self.declare(declared, declared, "?")
                any_of = (form.head == "exists") == wanted
                return Condition.join([inner.condition(body, wanted)], any_of=any_of, variables=variables)
        return Condition.of(self.atom(form), wanted)

    def effect(self, forms: Sequence[Form]) -> Effect:
        """Read the effect that is the conjunction of these."""
        adds = []
        deletes = []
        parts = []
        for form in forms:
            match form:
                case ["not", Form() as deleted]:
                    deletes.append(self.state_atom(deleted))
                case ["when", Form() as condition, Form() as body]:
                    parts.append(replace(self.effect(conjuncts(body)), condition=self.condition(condition)))
                case ["forall", Form() as declared, Form() as body]:
                    variables, inner = self.declare(declared, declared, "?")
                    parts.append(replace(inner.effect(conjuncts(body)), variables=variables))
                case _:
                    adds.append(self.state_atom(form))
        return Effect(tuple(adds), tuple(deletes), tuple(parts))

    def state_atom(self, form: Form) -> Atom:
        """Read an atom that a state may hold, which an equality is not."""
        return self._applied(form, self.predicates, "predicates")

    def _applied(self, form: Form, arities: Mapping[str, int], kind: str) -> Atom:
        if arities.get(form.head) != len(form) - 1 or not all(isinstance(term, str) for term in form):
            raise form.unreadable(f"fits none of the domain's {kind}")
        if unknown := [term for term in form[1:] if term not in self.terms]:
            raise form.fault(f"{unknown[0]} in {form} is not declared")
        return tuple(form)


def operands(form: Form) -> list[Form]:
    """Return all that follows a form's first word, which must be forms."""
    if not all(isinstance(operand, Form) for operand in form[1:]):
        raise form.unreadable()
    return form[1:]


def conjuncts(form: Form) -> list[Form]:
    """Return the parts of a conjunction, however it is nested. Any other form is its own only part."""
    if form and form.head != "and":
        return [form]
    return [conjunct for operand in operands(form) for conjunct in conjuncts(operand)]


def read_name(form: Form, word: Any, prefix: str = "") -> str:
    if not (isinstance(word, str) and word.startswith(prefix) and NAME.fullmatch(word.removeprefix(prefix))):
        raise form.fault(f"not valid PDDL here: {word} is no {'variable' if prefix else 'name'}")
    return word


def read_cost(form: Form, word: str) -> Decimal:
    if not re.fullmatch(r"[0-9]+(\.[0-9]*)?", word):
        raise form.fault(f"a cost is a number from 0 up, and {word} is none")
    return Decimal(word).normalize()


def read_typed_list(form: Form, items: Sequence[Any], prefix: str = "") -> Iterator[tuple[str, frozenset[str]]]:
    """Yield each name of a list such as `a b - block c`, with its possible types."""
    names = []
    remaining = iter(items)
    for item in remaining:
        if item != "-":
            names.append(read_name(form, item, prefix))
            continue
        match next(remaining, None):
            case ["either", *kinds] if kinds:
                pass
            case str(kind):
                kinds = [kind]
            case _:
                raise form.unreadable("lacks a type after a dash")
        types = frozenset(read_name(form, kind) for kind in kinds)
        yield from ((name, types) for name in names)
        names = []
    yield from ((name, frozenset(["object"])) for name in names)
