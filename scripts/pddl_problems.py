"""Write folders of small synthetic problems for three competition domains: `python scripts/pddl_problems.py FOLDER`."""

import random
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

from jsonargparse import auto_cli

DOMAINS = Path(__file__).parent / "pddl_domains"


@dataclass(frozen=True)
class Draft:
    """The sections of a problem file."""

    objects: str
    init: list[str]
    goal: list[str]
    metric: str = ""

    def write(self, domain: str, name: str) -> str:
        init = " ".join(f"({atom})" for atom in self.init)
        goal = " ".join(f"({atom})" for atom in self.goal)
        heading = f"(define (problem {name}) (:domain {domain})"
        return f"{heading}\n  (:objects {self.objects})\n  (:init {init})\n  (:goal (and {goal})){self.metric})\n"


def draw_gripper(rng: random.Random) -> Draft:
    """Draw 2 to 7 balls in three rooms, each of which must go to another."""
    rooms = ["rooma", "roomb", "roomc"]
    hands = ["left", "right"]
    ways = {f"ball{number}": rng.sample(rooms, 2) for number in range(rng.randint(2, 7))}
    init = [f"room {room}" for room in rooms] + [f"at-robby {rng.choice(rooms)}"]
    init += [f"{predicate} {hand}" for hand in hands for predicate in ("gripper", "free")]
    init += [atom for ball, (start, _) in ways.items() for atom in (f"ball {ball}", f"at {ball} {start}")]
    return Draft(" ".join([*rooms, *hands, *ways]), init, [f"at {ball} {end}" for ball, (_, end) in ways.items()])


def draw_miconic(rng: random.Random) -> Draft:
    """Draw 1 to 6 passengers on four floors."""
    floors = [f"f{number}" for number in range(4)]
    ways = {f"p{number}": rng.sample(floors, 2) for number in range(rng.randint(1, 6))}
    init = [f"above {lower} {upper}" for lower, upper in combinations(floors, 2)] + [f"lift-at {rng.choice(floors)}"]
    init += [atom for who, (start, end) in ways.items() for atom in (f"origin {who} {start}", f"destin {who} {end}")]
    return Draft(f"{' '.join(ways)} - passenger {' '.join(floors)} - floor", init, [f"served {who}" for who in ways])


def draw_transport(rng: random.Random) -> Draft:
    """Draw 1 to 6 packages and a truck in three places, with roads of length 1 to 9 between all."""
    places = [f"l{number}" for number in range(3)]
    ways = {f"p{number}": rng.sample(places, 2) for number in range(rng.randint(1, 6))}
    init = ["= (total-cost) 0", f"at truck0 {rng.choice(places)}"]
    init += [f"at {package} {start}" for package, (start, _) in ways.items()]
    for first, second in combinations(places, 2):
        length = rng.randint(1, 9)
        for ends in (f"{first} {second}", f"{second} {first}"):
            init += [f"road {ends}", f"= (road-length {ends}) {length}"]
    objects = f"{' '.join(places)} - location truck0 - truck {' '.join(ways)} - package"
    goal = [f"at {package} {end}" for package, (_, end) in ways.items()]
    return Draft(objects, init, goal, "\n  (:metric minimize (total-cost))")


DRAWS: dict[str, Callable[[random.Random], Draft]] = {
    "gripper": draw_gripper,
    "miconic": draw_miconic,
    "transport": draw_transport,
}


def write_problems(folder: Path, count: int = 500, seed: int = 0) -> None:
    """Write a folder for each domain, with its domain.pddl and problems.

    Args:
        folder: Where the three go. None of them may exist yet.
        count: Problems for each domain.
        seed: Seeds them.
    """
    for domain, draw in DRAWS.items():
        rng = random.Random(f"{seed}/{domain}")
        (folder / domain).mkdir(parents=True)
        shutil.copy(DOMAINS / f"{domain}.pddl", folder / domain / "domain.pddl")
        for number in range(1, count + 1):
            name = f"{domain}-{number}"
            (folder / domain / f"{name}.pddl").write_text(draw(rng).write(domain, name), "utf-8")


if __name__ == "__main__":
    auto_cli(write_problems)
