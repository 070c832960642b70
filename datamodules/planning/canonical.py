"""Canonical names: what a model calls a problem's objects, whatever their file calls them.

A name is a letter for the object's kind and a number, as in `a03`. The numbers follow the goal: a Blocksworld tower is
numbered upwards, and packages by where they must go.
"""

import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import count
from string import ascii_lowercase

from datamodules.planning.problem import Domain, Problem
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


def most_of_each_letter(problems: Iterable[Problem]) -> Counter[str]:
    """Return the most objects of each kind that any one of the problems has, by the kind's letter."""
    most = Counter[str]()
    for problem in problems:
        most |= Counter(_letters(problem).values())
    return most


def shifted_names(problem: Problem, most: Mapping[str, int], rng: random.Random) -> dict[str, str]:
    """Return new names for a canonical problem, in the same order, with each kind numbered from a drawn start.

    They stay among the names of a problem that has the `most` objects of each kind. So a model that trains on small
    problems meets the names that larger ones need.
    """
    letters = _letters(problem)
    names: dict[str, str] = {}
    for letter, object_count in sorted(Counter(letters.values()).items()):
        start = rng.randint(0, max(0, most.get(letter, 0) - object_count))
        of_kind = sorted(name for name in letters if letters[name] == letter)
        names |= zip(of_kind, _unused_names(letter, problem, start), strict=False)
    return names


def object_kinds(domain: Domain) -> list[str]:
    """Return the kinds of object in the order of their letters."""
    return [*sorted(domain.ancestors.keys() - {"object"}), *_unchanging_properties(domain), "object"]


def _unchanging_properties(domain: Domain) -> list[str]:
    return sorted(name for name, arity in domain.arities.items() if arity == 1 and name not in domain.fluents)


def _unused_names(letter: str, problem: Problem, start: int = 0) -> Iterator[str]:
    names = (write_name(letter, number) for number in count(start))
    return (name for name in names if name not in problem.domain.constants)


def _letters(problem: Problem) -> dict[str, str]:
    """Return the letter of each object's kind: its type, or else its first unchanging predicate of one argument."""
    domain = problem.domain
    properties = _unchanging_properties(domain)
    kinds = object_kinds(domain)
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
