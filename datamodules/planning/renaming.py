"""Whether two problems are the same up to the names of their objects."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import replace

from datamodules.planning.problem import Problem

_Colours = dict[str, int]


class Shapes:
    """A set of problems, up to renaming. Colour refinement sorts them into buckets, and a search settles each match."""

    def __init__(self, problems: Iterable[Problem] = ()) -> None:
        self._buckets: dict[Hashable, list[_Shape]] = defaultdict(list)
        self._sizes: set[Hashable] = set()
        for problem in problems:
            self.add(problem)

    def __len__(self) -> int:
        return sum(map(len, self._buckets.values()))

    def __contains__(self, problem: Problem) -> bool:
        return self.find(problem) is not None

    def find(self, problem: Problem) -> Problem | None:
        """Return the first problem added that equals this one up to renaming, or None."""
        if _size(problem) not in self._sizes:
            return None
        shape = _Shape(problem)
        return next(
            (candidate.problem for candidate in self._buckets.get(shape.key, ()) if shape.matches(candidate)), None
        )

    def add(self, problem: Problem) -> None:
        if problem not in self:
            self._sizes.add(_size(problem))
            shape = _Shape(problem)
            self._buckets[shape.key].append(shape)


def _size(problem: Problem) -> Hashable:
    return len(problem.objects), len(problem.init), len(problem.goal), len(problem.unwanted)


class _Shape:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        in_alternatives = [atom for part in problem.alternatives for atom in part.atoms()]
        self.parts = (problem.init, problem.goal, problem.unwanted, in_alternatives, problem.price_atoms)
        self.colours = self._refine({name: hash(kind) for name, kind in problem.objects})
        self.key = (_size(problem), *sorted(self.colours.values()))

    def matches(self, other: "_Shape", colours: _Colours | None = None, theirs: _Colours | None = None) -> bool:
        colours = colours or self.colours
        theirs = theirs or other.colours
        if (counts := Counter(colours.values())) != Counter(theirs.values()):
            return False
        named = {colour: name for name, colour in theirs.items()}
        if (name := next((name for name, colour in colours.items() if counts[colour] > 1), None)) is None:
            renamed = self.problem.renamed({name: named[colour] for name, colour in colours.items()})
            return replace(renamed, domain=other.problem.domain) == other.problem
        mark = hash((colours[name], "singled out"))
        marked = self._refine(colours | {name: mark})
        twins = [their for their in theirs if theirs[their] == colours[name]]
        return any(self.matches(other, marked, other._refine(theirs | {twin: mark})) for twin in twins)

    def _refine(self, colours: _Colours) -> _Colours:
        """Refine the objects' colours by the atoms that each is in, until that tells no more of them apart."""
        while True:
            sums = dict.fromkeys(colours, 0)
            for part, atoms in enumerate(self.parts):
                for predicate, *terms in atoms:
                    seen = (part, predicate, *[colours.get(term, term) for term in terms])
                    for place, term in enumerate(terms):
                        if term in sums:
                            sums[term] += hash((place, seen))
            refined = {name: hash((colour, sums[name])) for name, colour in colours.items()}
            if len(set(refined.values())) in (len(set(colours.values())), len(colours)):
                return refined
            colours = refined
