"""Canonical names: what a model calls a problem's objects, whatever their file calls them.

A name is a letter for the object's kind and a number, as in `a03`. The numbers follow the goal: a Blocksworld tower is
numbered upwards, and packages by where they must go.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from string import ascii_lowercase

from datamodules.planning.problem import Problem
from datamodules.planning.renaming import canonical_order


def write_name(letter: str, number: int) -> str:
    return f"{letter}{number:02}"


def canonical_names(problem: Problem) -> dict[str, str]:
    """Return each object's canonical name."""
    letters = _letters(problem)
    unused = {letter: _unused_names(letter, problem) for letter in set(letters.values())}
    return {name: next(unused[letters[name]]) for name in _in_naming_order(problem, letters)}


def canonical(problem: Problem) -> Problem:
    """Return the problem under its canonical names. It remembers the ones that it had."""
    names = canonical_names(problem)
    return replace(problem.renamed(names), given_names={new: old for old, new in names.items()})


def _unused_names(letter: str, problem: Problem) -> Iterator[str]:
    names = (write_name(letter, number) for number in count())
    return (name for name in names if name not in problem.domain.constants)


def _letters(problem: Problem) -> dict[str, str]:
    """Return the letter of each object's kind: its type, or else its first unchanging predicate of one argument."""
    domain = problem.domain
    properties = sorted(name for name, arity in domain.arities.items() if arity == 1 and name not in domain.fluents)
    kinds = [*sorted(domain.ancestors.keys() - {"object"}), *properties, "object"]
    letters = {}
    for name, kind in problem.objects:
        if kind == "object":
            kind = next((predicate for predicate in properties if (predicate, name) in problem.init), kind)
        letters[name] = ascii_lowercase[kinds.index(kind) % len(ascii_lowercase)]
    return letters


def _in_naming_order(problem: Problem, letters: dict[str, str]) -> list[str]:
    """Return the objects depth first, each after the one that it belongs to, and otherwise in canonical order."""
    order = canonical_order(problem)
    owners = _owners(problem, letters, {name: rank for rank, name in enumerate(order)})
    belongings = defaultdict(list)
    for name in order:
        belongings[owners.get(name)].append(name)
    visited: dict[str, None] = {}
    stack = [*belongings[None], *order][::-1]  # objects that own each other in a ring come last
    while stack:
        if (name := stack.pop()) not in visited:
            visited[name] = None
            stack += reversed(belongings[name])
    return list(visited)


def _owners(problem: Problem, letters: dict[str, str], ranks: dict[str, int]) -> dict[str, str]:
    """Return what each object belongs to: the second argument of an atom in which it is the first.

    The goal counts first. Then come the unchanging atoms and the other initial ones, between objects of two kinds.
    """
    changing = {atom for atom in problem.init if atom[0] in problem.domain.fluents}
    sources = (problem.goal, problem.init - changing, changing)
    links = [(precedence, atom) for precedence, atoms in enumerate(sources) for atom in atoms]
    candidates = defaultdict(list)
    for precedence, (predicate, *terms) in links:
        if len(terms) > 1 and ranks.keys() >= set(terms[:2]):
            name, owner = terms[:2]
            if precedence == 0 or letters[name] != letters[owner]:
                candidates[name].append((precedence, predicate, ranks[owner], owner))
    return {name: min(options)[-1] for name, options in candidates.items()}
