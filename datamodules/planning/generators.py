"""Seeded problems of Blocksworld and Logistics, with the predicates and actions that the competitions use.

A problem is drawn with fixed names, so that all of one size share their grounding, and is renamed once it is solved.
"""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from itertools import pairwise
from math import comb, factorial
from string import ascii_lowercase

from datamodules.planning.reading import parse_domain
from datamodules.planning.strips import Atom, Domain, Problem

MAX_SIZE = len(ascii_lowercase)


@dataclass(frozen=True)
class Generator:
    draw: Callable[[int, random.Random], Problem]  # of a size
    names: Callable[[Problem, random.Random], dict[str, str]]
    sizes: tuple[int, ...]


@cache
def builtin_domain(name: str) -> Domain:
    return parse_domain((files(__package__) / "domains" / f"{name}.pddl").read_text("utf-8"))


def draw_blocksworld(size: int, rng: random.Random) -> Problem:
    """The goal is the `on` atoms of another arrangement; half of the time, only some of them."""
    blocks = list(ascii_lowercase[:size])
    init: set[Atom] = {("handempty",)}
    for tower in _towers(blocks, rng):
        init |= {("clear", tower[0]), *(("on", *pair) for pair in pairwise(tower)), ("ontable", tower[-1])}
    while True:
        goal = [("on", *pair) for tower in _towers(blocks, rng) for pair in pairwise(tower)]
        goal = rng.sample(goal, rng.randint(1, len(goal))) if goal and rng.random() < 0.5 else goal
        if not init.issuperset(goal):
            return _problem("blocksworld", blocks, init, goal)


def draw_logistics(size: int, rng: random.Random) -> Problem:
    """`size` packages. Two cities, or from four packages up to three, each with a truck and up to three places."""
    cities = rng.randint(2, 2 + (size > 3))
    places = rng.randint(1, 3)
    planes = rng.randint(1, 2)
    locations = [f"l{city}-{n}" for city in range(cities) for n in range(places)]
    airports = locations[::places]
    packages = [f"p{n}" for n in range(size)]
    init: set[Atom] = {("airport", each) for each in airports}
    for n, location in enumerate(locations):
        init |= {("location", location), ("in-city", location, f"c{n // places}")}
    for city in range(cities):
        init |= {("city", f"c{city}"), ("truck", f"t{city}"), ("at", f"t{city}", f"l{city}-{rng.randrange(places)}")}
    for kind, names, starts in (("airplane", [f"a{n}" for n in range(planes)], airports), ("obj", packages, locations)):
        init |= {atom for name in names for atom in ((kind, name), ("at", name, rng.choice(starts)))}
    while True:
        goal = [("at", each, rng.choice(locations)) for each in packages if rng.random() < 0.9]
        if not init.issuperset(goal):
            return _problem("logistics", sorted({name for atom in init for name in atom[1:]}), init, goal)


def _towers(blocks: list[str], rng: random.Random) -> Iterator[list[str]]:
    """Uniform over arrangements: the Lah number C(n - 1, k - 1) n! / k! counts those with k towers."""
    n = len(blocks)
    [count] = rng.choices(range(1, n + 1), [comb(n - 1, k - 1) / factorial(k) for k in range(1, n + 1)])
    order = rng.sample(blocks, n)
    cuts = sorted(rng.sample(range(1, n), count - 1))
    return (order[start:stop] for start, stop in pairwise([0, *cuts, n]))


def _problem(
    domain: str, objects: list[str], init: set[Atom], goal: list[tuple[str, str, str]] | list[Atom]
) -> Problem:
    return Problem(
        builtin_domain(domain), tuple((name, "object") for name in objects), frozenset(init), frozenset(goal)
    )


def _name_blocks(problem: Problem, rng: random.Random) -> dict[str, str]:
    """Early letters, as in most files, half of the time. They keep their order, and so ties break alike."""
    size = len(problem.objects)
    letters = ascii_lowercase[: size if rng.random() < 0.5 else rng.randint(size, max(size, 15))]
    return dict(zip((name for name, _ in problem.objects), sorted(rng.sample(letters, size)), strict=True))


def _name_logistics(problem: Problem, rng: random.Random) -> dict[str, str]:
    """Packages and planes are numbered with gaps. A city's number is its truck's and its places' too."""

    def numbers(letter: str, most: int) -> dict[str, str]:
        own = sorted((name[1:] for name, _ in problem.objects if name[0] == letter), key=int)
        return dict(zip(own, map(str, sorted(rng.sample(range(max(most, len(own))), len(own)))), strict=True))

    drawn = {"p": numbers("p", 8), "a": numbers("a", 3)} | dict.fromkeys("ctl", numbers("c", 3))
    parts = {name: name[1:].partition("-") for name, _ in problem.objects}
    return {name: name[0] + drawn[name[0]][number] + dash + place for name, (number, dash, place) in parts.items()}


GENERATORS = {
    "blocksworld": Generator(draw_blocksworld, _name_blocks, (3, 4, 5)),
    "logistics": Generator(draw_logistics, _name_logistics, (1, 2)),
}
