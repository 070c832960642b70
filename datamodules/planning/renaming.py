"""An order of a problem's objects that does not depend on their names, and problems up to renaming."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator

from datamodules.planning.problem import Problem

_Colours = dict[str, int]  # each object's rank among the classes of objects that have not been told apart
_SINGLED_OUT = -1  # a colour that no rank has


class Shapes:
    """A set of problems, up to renaming."""

    def __init__(self, problems: Iterable[Problem] = ()) -> None:
        self._first_of_shape: dict[Hashable, Problem] = {}
        self._sizes: set[Hashable] = set()
        for problem in problems:
            self._sizes.add(_size(problem))
            self._first_of_shape.setdefault(_shape(problem), problem)

    def __len__(self) -> int:
        return len(self._first_of_shape)

    def __contains__(self, problem: Problem) -> bool:
        return self.find(problem) is not None

    def find(self, problem: Problem) -> Problem | None:
        """Return the first problem that equals this one up to renaming, or None."""
        return self._first_of_shape.get(_shape(problem)) if _size(problem) in self._sizes else None


def canonical_order(problem: Problem) -> list[str]:
    """Return the objects in an order that follows from the problem's structure alone.

    Two problems are equal up to renaming exactly if they are equal once their objects are numbered in this order.
    """
    kinds = sorted({kind for _, kind in problem.objects})
    search = _Search(problem)
    search.explore({name: kinds.index(kind) for name, kind in problem.objects}, ())
    return min(search.orders.items())[1]


class _Search:
    """Individualisation and refinement: singles out objects in every way, but for those that a symmetry repeats."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        in_alternatives = [atom for part in problem.alternatives for atom in part.atoms()]
        self.parts = (problem.init, problem.goal, problem.unwanted, in_alternatives, problem.price_atoms)
        self.orders: dict[tuple, list[str]] = {}  # by the problem as each order numbers it
        self.paths: dict[tuple, tuple[str, ...]] = {}  # the objects that were singled out on the way to that order
        self.symmetries: list[dict[str, str]] = []

    def explore(self, colours: _Colours, path: tuple[str, ...]) -> int:
        """Find the orders below `path`, and return the depth from which the search goes on."""
        colours = self._refine(colours)
        tied = [colour for colour, count in Counter(colours.values()).items() if count > 1]
        if not tied:
            return self._record(sorted(colours, key=colours.__getitem__), path)
        tried: set[str] = set()
        for name in [name for name, colour in colours.items() if colour == min(tied)]:
            if name not in self._orbit(tried, path):
                tried.add(name)
                depth = self.explore(colours | {name: _SINGLED_OUT}, (*path, name))
                if depth < len(path):
                    return depth
        return len(path)

    def _record(self, order: list[str], path: tuple[str, ...]) -> int:
        """Keep an order, and return the depth from which the search goes on.

        An order that numbers the problem as an earlier one did shows a symmetry. Its branch of the search then mirrors
        the earlier one's, and is left at the depth where the two part.
        """
        numbered = _numbered(self.problem, order)
        if numbered not in self.orders:
            self.orders[numbered] = order
            self.paths[numbered] = path
            return len(path)
        self.symmetries.append(dict(zip(self.orders[numbered], order, strict=True)))
        return next(depth for depth, name in enumerate(path) if name != self.paths[numbered][depth])

    def _orbit(self, names: set[str], path: tuple[str, ...]) -> set[str]:
        """Return where the known symmetries that leave `path` alone can take these objects."""
        symmetries = [symmetry for symmetry in self.symmetries if all(symmetry[name] == name for name in path)]
        orbit = set(names)
        while new := {symmetry[name] for symmetry in symmetries for name in orbit} - orbit:
            orbit |= new
        return orbit

    def _refine(self, colours: _Colours) -> _Colours:
        """Split the classes by the atoms that each object is in, until that tells no more of them apart."""
        while True:
            roles = defaultdict(list)
            for name, role in self._roles(colours):
                roles[name].append(role)
            marks = {name: (colour, *sorted(roles[name])) for name, colour in colours.items()}
            ranks = {mark: rank for rank, mark in enumerate(sorted(set(marks.values())))}
            refined = {name: ranks[mark] for name, mark in marks.items()}
            if len(ranks) in (len(set(colours.values())), len(colours)):
                return refined
            colours = refined

    def _roles(self, colours: _Colours) -> Iterator[tuple[str, tuple]]:
        """Yield each object of each atom, with all that can be said of its place there without a name."""
        for part, atoms in enumerate(self.parts):
            for predicate, *terms in atoms:
                seen = [(colours[term], "") if term in colours else (0, term) for term in terms]
                for place, term in enumerate(terms):
                    yield term, (part, predicate, place, *seen)


def _size(problem: Problem) -> Hashable:
    return len(problem.objects), len(problem.init), len(problem.goal), len(problem.unwanted)


def _shape(problem: Problem) -> Hashable:
    return _numbered(problem, canonical_order(problem))


def _numbered(problem: Problem, order: list[str]) -> tuple:
    """Return all that a problem says, with numbers for its objects, in a form that can be sorted."""
    renamed = problem.renamed({name: f"#{number}" for number, name in enumerate(order)})
    atoms = (tuple(sorted(part)) for part in (renamed.init, renamed.goal, renamed.unwanted))
    return (renamed.objects, *atoms, renamed.alternatives, renamed.prices, renamed.has_costs)
