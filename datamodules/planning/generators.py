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

from datamodules.planning.formulas import Atom
from datamodules.planning.problem import Domain, Plan, Problem
from datamodules.planning.reading import parse_domain
from datamodules.planning.teachers import plan_blocksworld, plan_logistics

MAX_SIZE = len(ascii_lowercase)


@dataclass(frozen=True)
class Generator:
    draw: Callable[[int, random.Random], Problem]  # of a size
    names: Callable[[Problem, random.Random], dict[str, str]]
    sizes: tuple[int, ...]
    teacher: Callable[[Problem], Plan]  # of satisficing plans


@cache
def builtin_domain(name: str) -> Domain:
    """Return one of the PDDL domains that are shipped."""
    return parse_domain((files(__package__) / "domains" / f"{name}.pddl").read_text("utf-8"))


def draw_blocksworld(size: int, rng: random.Random) -> Problem:
    """Draw a Blocksworld problem with `size` blocks.

    The goal is the `on` atoms of another arrangement; half of the time, only some of them.
    """
    blocks = list(ascii_lowercase[:size])
    init: set[Atom] = {("handempty",)}
    for tower in _towers(blocks, rng):
        init |= {("clear", tower[0]), *(("on", *pair) for pair in pairwise(tower)), ("ontable", tower[-1])}
    while True:
        goal = [("on", *pair) for tower in _towers(blocks, rng) for pair in pairwise(tower)]
        goal = rng.sample(goal, rng.randint(1, len(goal))) if goal and rng.random() < 0.5 else goal
        if not init.issuperset(goal):
            return _problem("blocksworld", blocks, init, goal)


def draw_logistics(size: int, rng: random.Random, max_cities: int | None = None, max_airplanes: int = 2) -> Problem:
    """Draw a Logistics problem with `size` packages.

    By default it has two cities, or from four packages on up to three. Each has a truck and up to three places.
    """
    cities = rng.randint(2, max_cities or 2 + (size > 3))
    places = rng.randint(1, 3)
    planes = rng.randint(1, max_airplanes)
    locations = [f"l{city}-{place}" for city in range(cities) for place in range(places)]
    airports = locations[::places]
    packages = [f"p{index}" for index in range(size)]
    init: set[Atom] = {("airport", airport) for airport in airports}
    for index, location in enumerate(locations):
        init |= {("location", location), ("in-city", location, f"c{index // places}")}
    for city in range(cities):
        init |= {("city", f"c{city}"), ("truck", f"t{city}"), ("at", f"t{city}", f"l{city}-{rng.randrange(places)}")}
    for kind, names, starts in (
        ("airplane", [f"a{index}" for index in range(planes)], airports),
        ("obj", packages, locations),
    ):
        init |= {atom for name in names for atom in ((kind, name), ("at", name, rng.choice(starts)))}
    while True:
        goal = [("at", package, rng.choice(locations)) for package in packages if rng.random() < 0.9]
        if not init.issuperset(goal):
            return _problem("logistics", sorted({name for atom in init for name in atom[1:]}), init, goal)


def _towers(blocks: list[str], rng: random.Random) -> Iterator[list[str]]:
    """Yield the towers of a uniformly drawn arrangement.

    The Lah number C(n - 1, k - 1) n! / k! counts the arrangements of n blocks in k towers.
    """
    block_count = len(blocks)
    [count] = rng.choices(
        range(1, block_count + 1),
        [comb(block_count - 1, towers - 1) / factorial(towers) for towers in range(1, block_count + 1)],
    )
    order = rng.sample(blocks, block_count)
    cuts = sorted(rng.sample(range(1, block_count), count - 1))
    return (order[start:stop] for start, stop in pairwise([0, *cuts, block_count]))


def _problem(
    domain: str, objects: list[str], init: set[Atom], goal: list[tuple[str, str, str]] | list[Atom]
) -> Problem:
    return Problem(
        builtin_domain(domain), tuple((name, "object") for name in objects), frozenset(init), frozenset(goal)
    )


def _name_blocks(problem: Problem, rng: random.Random) -> dict[str, str]:
    """Return new names for the blocks.

    Half of the time they are early letters, as in most files. They keep their order, and so ties break alike.
    """
    size = len(problem.objects)
    letters = ascii_lowercase[: size if rng.random() < 0.5 else rng.randint(size, max(size, 15))]
    return dict(zip((name for name, _ in problem.objects), sorted(rng.sample(letters, size)), strict=True))


def _name_logistics(problem: Problem, rng: random.Random) -> dict[str, str]:
    """Return new names for the objects.

    Packages and planes are numbered with gaps. A city's number is its truck's and its places' too.
    """

    def numbers(letter: str, most: int) -> dict[str, str]:
        suffixes = sorted((name[1:] for name, _ in problem.objects if name[0] == letter), key=int)
        return dict(
            zip(suffixes, map(str, sorted(rng.sample(range(max(most, len(suffixes))), len(suffixes)))), strict=True)
        )

    drawn = {"p": numbers("p", 8), "a": numbers("a", 3)} | dict.fromkeys("ctl", numbers("c", 3))
    parts = {name: name[1:].partition("-") for name, _ in problem.objects}
    return {name: name[0] + drawn[name[0]][number] + dash + place for name, (number, dash, place) in parts.items()}


GENERATORS = {
    "blocksworld": Generator(draw_blocksworld, _name_blocks, (3, 4, 5), plan_blocksworld),
    "logistics": Generator(draw_logistics, _name_logistics, (1, 2), plan_logistics),
}
