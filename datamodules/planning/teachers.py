"""Quick plans for the built-in generators' problems, by rules that are written for each domain.

They are valid and short, but need not be optimal. Ties go to the first name, so that a model can learn the choice.
"""

from collections.abc import Iterator
from typing import NamedTuple

from datamodules.planning.formulas import Atom
from datamodules.planning.problem import Plan, Problem


class _Leg(NamedTuple):
    """A part of a package's way, in one vehicle."""

    package: str
    origin: str
    destination: str


def plan_blocksworld(problem: Problem) -> Plan:
    """Put a block in its final place whenever one can go there, and otherwise put a misplaced one on the table.

    This is GN1, by Gupta and Nau. No block moves more than twice.
    """
    blocks = [name for name, _ in problem.objects]
    support = _relation(problem.init, "on")
    wanted_support = _relation(problem.goal, "on")

    def is_placed(block: str | None) -> bool:
        if block is None:  # the table
            return True
        below = support.get(block)
        suits = below == wanted_support[block] if block in wanted_support else below not in wanted_support.values()
        return suits and is_placed(below)

    def is_clear(block: str | None) -> bool:
        return block not in support.values()

    plan: list[Atom] = []
    while movable := [block for block in blocks if is_clear(block) and not is_placed(block)]:
        final_moves = [(block, wanted_support.get(block)) for block in movable]
        moves = [(block, onto) for block, onto in final_moves if is_clear(onto) and is_placed(onto)]
        moves += [(block, None) for block in movable if block in support]
        block, onto = moves[0]
        plan.append(("unstack", block, support.pop(block)) if block in support else ("pick-up", block))
        plan.append(("stack", block, onto) if onto else ("put-down", block))
        if onto:
            support[block] = onto
    return tuple(plan)


def plan_logistics(problem: Problem) -> Plan:
    """Move all packages in three phases: by truck within their city, by one airplane, and by truck to their goal."""
    position = _relation(problem.init, "at")
    city_of = _relation(problem.init, "in-city")
    airport_of = {city_of[place]: place for place in _objects_with(problem, "airport")}
    by_road, by_air, from_airport = list[_Leg](), list[_Leg](), list[_Leg]()
    for package, goal in _relation(problem.goal, "at").items():
        start = position[package]
        if city_of[start] == city_of[goal]:
            by_road.append(_Leg(package, start, goal))
        else:
            departure, arrival = airport_of[city_of[start]], airport_of[city_of[goal]]
            by_road.append(_Leg(package, start, departure))
            by_air.append(_Leg(package, departure, arrival))
            from_airport.append(_Leg(package, arrival, goal))

    def drive(legs: list[_Leg]) -> Iterator[Atom]:
        for truck in _objects_with(problem, "truck"):
            city = city_of[position[truck]]
            yield from _carry(truck, [leg for leg in legs if city_of[leg.origin] == city], position, city)

    airplane = _objects_with(problem, "airplane")[0]
    return (*drive(by_road), *_carry(airplane, by_air, position), *drive(from_airport))


def _carry(vehicle: str, legs: list[_Leg], position: dict[str, str], city: str | None = None) -> Iterator[Atom]:
    """Yield the actions of a truck in its city, or else of an airplane, and keep its `position` up to date.

    It unloads and loads all that it can wherever it is, and fetches every package before it goes only to deliver.
    """
    kind = "truck" if city else "airplane"
    waiting = [leg for leg in legs if leg.origin != leg.destination]
    aboard: list[_Leg] = []
    while True:
        here = position[vehicle]
        yield from ((f"unload-{kind}", leg.package, vehicle, here) for leg in aboard if leg.destination == here)
        loaded = [leg for leg in waiting if leg.origin == here]
        yield from ((f"load-{kind}", leg.package, vehicle, here) for leg in loaded)
        waiting = [leg for leg in waiting if leg not in loaded]
        aboard = sorted(leg for leg in (*aboard, *loaded) if leg.destination != here)
        if not (waiting or aboard):
            return
        there = position[vehicle] = waiting[0].origin if waiting else aboard[0].destination
        yield ("drive-truck", vehicle, here, there, city) if city else ("fly-airplane", vehicle, here, there)


def _relation(atoms: frozenset[Atom], predicate: str) -> dict[str, str]:
    """Return the second argument of each of a predicate's atoms, by the first, in the order of names."""
    return {atom[1]: atom[2] for atom in sorted(atoms) if atom[0] == predicate}


def _objects_with(problem: Problem, predicate: str) -> list[str]:
    return sorted(atom[1] for atom in problem.init if atom[0] == predicate)
