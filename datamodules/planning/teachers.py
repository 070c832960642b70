"""Quick plans for the built-in generators' problems, by rules that are written for each domain.

They are valid, but need not be optimal. Ties go to the first name, so that a model can learn the choice.
"""

from collections.abc import Iterator
from itertools import pairwise

from datamodules.planning.formulas import Atom
from datamodules.planning.problem import Plan, Problem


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
    """Deliver one package after another: by truck within a city, and by an airplane between two.

    Carrying several at once would give shorter plans, which a small model learns far more slowly.
    """
    position = _relation(problem.init, "at")
    city_of = _relation(problem.init, "in-city")
    airport_of = {city_of[place]: place for place in _objects_with(problem, "airport")}
    truck_of = {city_of[position[truck]]: truck for truck in _objects_with(problem, "truck")}
    airplanes = _objects_with(problem, "airplane")

    def carry(package: str, origin: str, destination: str) -> Iterator[Atom]:
        city = city_of[origin]
        by_road = city == city_of[destination]
        at_hand = [airplane for airplane in airplanes if position[airplane] == origin]
        kind, vehicle = ("truck", truck_of[city]) if by_road else ("airplane", (at_hand or airplanes)[0])
        for place, handling in ((origin, "load"), (destination, "unload")):
            if position[vehicle] != place:
                move = (vehicle, position[vehicle], place)
                yield ("drive-truck", *move, city) if by_road else ("fly-airplane", *move)
                position[vehicle] = place
            yield (f"{handling}-{kind}", package, vehicle, place)

    plan: list[Atom] = []
    for package, goal in _relation(problem.goal, "at").items():
        start = position[package]
        airports = [airport_of[city_of[start]], airport_of[city_of[goal]]] if city_of[start] != city_of[goal] else []
        for origin, destination in pairwise(dict.fromkeys([start, *airports, goal])):
            plan += carry(package, origin, destination)
    return tuple(plan)


def _relation(atoms: frozenset[Atom], predicate: str) -> dict[str, str]:
    """Return the second argument of each of a predicate's atoms, by the first, in the order of names."""
    return {atom[1]: atom[2] for atom in sorted(atoms) if atom[0] == predicate}


def _objects_with(problem: Problem, predicate: str) -> list[str]:
    return sorted(atom[1] for atom in problem.init if atom[0] == predicate)
