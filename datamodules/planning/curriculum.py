"""Which problems are trained on and tested, and with which plans."""

import random
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Literal
from zlib import crc32

from datamodules.errors import InputError, require_at_least, setting
from datamodules.planning.canonical import canonical, canonical_names, most_of_each_letter, shifted_names
from datamodules.planning.generators import GENERATORS, MAX_SIZE, Generator, builtin_domain, draw_logistics
from datamodules.planning.given_plans import read_lessons, with_cheaper_plans
from datamodules.planning.grounding import MAX_GROUNDING, World, ground
from datamodules.planning.lessons import Lesson, LessonMaker, Plans, in_growing_sizes
from datamodules.planning.problem import Domain, Plan, Problem
from datamodules.planning.reading import MAX_NESTING, read_folder
from datamodules.planning.renaming import Shapes
from datamodules.planning.search import count_states
from datamodules.planning.solving import Solver
from datamodules.planning.text import StateCoT, write_prompt
from datamodules.records import Files
from datamodules.splits import draw_sides

AT_ONCE = 64  # draws that are solved together
PATIENCE = 2000  # draws in a row that may be of no use
HASH_BUCKETS = 5  # into which a checksum divides problems under canonical names
HELD_OUT_BUCKETS = {"test": 0, "val": 1}
SHIFTED_SHARE = 0.25  # of the training problems under canonical names, which are not numbered from 0
OOD_SHARE = 0.2  # the most of a folder that is held out for its size, unless sizes are given


@dataclass
class Curriculum:
    """The planning problems to train and test on, and the plans that are taught for them.

    Args:
        source: A built-in generator, which is synthetic, or `pddl`.
        path: For `pddl`, a folder with a domain.pddl and its problems, or one of those problems.
        exclude: A folder of problems. Whatever equals one of them up to renaming is kept out of training.
        plans: What to train on. `satisficing` plans reach larger problems than optimal ones, and come in growing sizes.
            `random_walk_pp` never revisits a state.
        plans_path: A file of training problems with plans, as `data` and `shorten` write them. Each plan is taught in
            place of a costlier one.
        state_cot: Write the state after each action, or with `short`, before it only the atoms that it depends on. By
            default as the model was trained, or else false.
        canonical_names: Name objects by the problem's structure, so that a file's names cannot change a result. By
            default as the model was trained, or else false.
        sizes: Numbers of blocks, of packages or of a problem's objects, drawn evenly; repeat one to weigh it. By
            default 3 to 5 blocks, 1 and 2 packages, or all that a folder has besides `ood_sizes`.
        ood_sizes: Those of the out-of-distribution test, which are never trained on. By default one more than the
            largest of `sizes`, or all that a folder has besides `sizes`, or else in `fit` its largest.
        max_cities: The most cities in a generated Logistics problem. By default 2, or from four packages on 3.
        max_airplanes: The most airplanes in one.
        counts: How many training, validation, test and out-of-distribution problems to draw.
        walk_steps: The fewest and the most steps of a walk.
        test_fraction: The share of a folder's problems that training does not start from, and that `fit` tests on.
        seed: Seeds all of this.
        max_states: Where the built-in search hands over to Fast Downward.
        time_limit: Fast Downward's seconds for each problem.
        max_grounding: The most bindings to try in grounding a problem.
        max_nesting: The deepest brackets in a PDDL file.
    """

    source: Literal["blocksworld", "logistics", "pddl"] = "blocksworld"
    path: str | None = None
    exclude: str | None = None
    plans: Plans = "optimal"
    plans_path: str | None = None
    state_cot: StateCoT | None = None
    canonical_names: bool | None = None
    sizes: list[int] | None = None
    ood_sizes: list[int] | None = None
    max_cities: int | None = None
    max_airplanes: int = 2
    counts: tuple[int, int, int, int] = (28_000, 200, 200, 100)
    walk_steps: tuple[int, int] = (2, 20)
    test_fraction: float = 0.2
    seed: int = 0
    max_states: int = 20_000
    time_limit: float = 60
    max_grounding: int = MAX_GROUNDING
    max_nesting: int = MAX_NESTING

    def __post_init__(self) -> None:
        if (self.source == "pddl") != bool(self.path):
            raise InputError(f"{setting('data.source', 'pddl')} and {setting('data.path')} go together.")
        require_at_least(2, "data", max_cities=self.max_cities)
        require_at_least(1, "data", max_airplanes=self.max_airplanes)
        self.files = Files()
        self.solver = Solver(self.max_states, self.time_limit, self.max_grounding)
        if self.generator:
            self.sizes = self.sizes or list(self.generator.sizes)
            self.ood_sizes = self.ood_sizes or [max(self.sizes) + 1]
            least = 1 + (self.source == "blocksworld")
            both = [*self.sizes, *self.ood_sizes]
            if min(both) < least or max(both) > MAX_SIZE or set(self.sizes) & set(self.ood_sizes):
                raise InputError(
                    f"{setting('data.sizes')} and {setting('data.ood_sizes')} must differ, and lie from {least} to "
                    f"{MAX_SIZE}."
                )
        require_at_least(0, "data", counts=min(self.counts), max_states=self.max_states, time_limit=self.time_limit)
        if not 1 <= self.walk_steps[0] <= self.walk_steps[1]:
            raise InputError(f"{setting('data.walk_steps')} is the fewest and the most steps, as in [2,20].")
        self.split_version = 2  # at 1, a folder's problems are split whatever their sizes
        self.tally: Counter[str] = Counter()  # what became of the draws
        self._visited: dict[tuple[int, World], set[int]] = defaultdict(set)

    @cached_property
    def generator(self) -> Generator | None:
        """What draws the problems, or None for a folder."""
        if self.source != "logistics":
            return GENERATORS.get(self.source)
        draw = partial(draw_logistics, max_cities=self.max_cities, max_airplanes=self.max_airplanes)
        return replace(GENERATORS["logistics"], draw=draw)

    @cached_property
    def folder(self) -> list[Problem]:
        problems = self._read(self.path) if self.path else []
        return list(map(canonical, problems)) if self.canonical_names else problems

    @property
    def domain(self) -> Domain:
        return self.folder[0].domain if self.folder else builtin_domain(self.source)

    @cached_property
    def folder_sets(self) -> dict[str, list[Problem]]:
        """A folder's problems of the training sizes under `test`, and any of the held-out sizes under `ood`."""
        if self.generator or self.split_version == 1:
            return {"test": self.folder}
        present = {self.size(problem) for problem in self.folder}
        training_sizes = set(self.sizes or present - set(self.ood_sizes or ()))
        held_out_sizes = set(self.ood_sizes or present - training_sizes)
        if training_sizes & held_out_sizes:
            raise InputError(f"{setting('data.sizes')} and {setting('data.ood_sizes')} must differ.")
        if not present & (training_sizes | held_out_sizes):
            raise self._lacks_sizes(f"{setting('data.sizes')} and {setting('data.ood_sizes')} name none of them")
        return self._split_by_size(training_sizes, held_out_sizes)

    @cached_property
    def fitting_sets(self) -> dict[str, list[Problem]]:
        """Like `folder_sets`, for training: unless sizes are given, the folder's largest problems are held out."""
        if self.generator or self.split_version == 1 or self.sizes or self.ood_sizes:
            return self.folder_sets
        sizes = sorted(map(self.size, self.folder), reverse=True)
        largest_trained = sizes[int(OOD_SHARE * len(sizes))]
        training_sizes = {size for size in sizes if size <= largest_trained}
        return self._split_by_size(training_sizes, set(sizes) - training_sizes)

    @property
    def sizes_grow(self) -> bool:
        """Whether training takes its lessons in their order, which begins with the small problems."""
        return self.plans == "satisficing"

    @property
    def left_out(self) -> int:
        """How many of a folder's problems have neither a training size nor a held-out one."""
        return len(self.folder) - sum(map(len, self.folder_sets.values()))

    def describe(self) -> str:
        if self.generator:
            return f"synthetic {self.source} problems"
        return f"{self.path}, less {self.left_out} problems of other sizes" if self.left_out else str(self.path)

    @cached_property
    def tests(self) -> dict[str, list[Problem]]:
        """The problems that training is tested on: under `test`, and those of the held-out sizes under `ood`."""
        if not self.generator:
            problems = self.fitting_sets["test"]
            sides = draw_sides(
                (problem.name for problem in problems), 0, self.test_fraction * (len(problems) > 1), self.seed
            )
            return self.fitting_sets | {"test": [problem for problem in problems if sides[problem.name] == "test"]}
        tests = {}
        for name, sizes, count in (("test", self.sizes, self.counts[2]), ("ood", self.ood_sizes, self.counts[3])):
            rng = random.Random(f"{self.seed}/{name}")
            drawn = dict[Problem, None]()
            for _ in range(20 * count):
                problem = self.generator.draw(rng.choice(sizes or ()), rng)
                problem = problem.renamed(self._names(problem, rng))
                if self._may_be_in(name, problem):
                    drawn[problem] = None
                if len(drawn) == count:
                    break
            tests[name] = [replace(problem, name=f"{name}-{number}") for number, problem in enumerate(drawn, 1)]
        return tests

    @cached_property
    def validation(self) -> list[Lesson]:
        return list(
            islice(
                self._draw("val", {problem for problems in self.tests.values() for problem in problems}), self.counts[1]
            )
        )

    @cached_property
    def drawn_for_training(self) -> list[Lesson]:
        """The training problems with their plans, drawn with replacement. None is a validation or test problem."""
        taken = {
            *(test_problem for test_problems in self.tests.values() for test_problem in test_problems),
            *(lesson.problem for lesson in self.validation),
        }
        return list(islice(self._draw("train", taken), self.counts[0]))

    @cached_property
    def training(self) -> list[Lesson]:
        """Those lessons as they are taught: in their order, with any shifted names and any cheaper plans."""
        lessons = self.drawn_for_training
        if self.canonical_names and self.tests.get("ood"):
            lessons = self._with_larger_problems_names(lessons)
        if self.plans_path:
            lessons = with_cheaper_plans(lessons, read_lessons(self.files, Path(self.plans_path).expanduser(), lessons))
        if not self.sizes_grow:
            return lessons
        sizes = [self.size(lesson.problem) for lesson in lessons]
        return in_growing_sizes(lessons, sizes, random.Random(f"{self.seed}/order"))

    def size(self, problem: Problem) -> int:
        """Return a problem's size: its number of packages in Logistics, and of objects in any other domain."""
        logistics = problem.domain.schemas.keys() == builtin_domain("logistics").schemas.keys()
        return (logistics and sum(atom[0] == "obj" for atom in problem.init)) or len(problem.objects)

    def world(self, problem: Problem) -> World:
        return ground(problem, self.max_grounding)

    def census(self) -> dict[str, float]:
        """Return how the training set overlaps the tests, and by size, the fraction of reachable states that its plans
        pass.
        """
        metrics: dict[str, float] = {f"data/train/{name}": count for name, count in self.tally.items()}
        problems = {lesson.problem for lesson in self.training}
        metrics |= {"data/train/problems": len(problems), "data/train/plans": len(self.training)}
        actions = sum(len(lesson.plan) for lesson in self.training)
        metrics["data/train/plan_length"] = actions / max(1, len(self.training))
        plans_by_size = Counter(self.size(lesson.problem) for lesson in self.training)
        metrics |= {f"data/train/size_{size}/plans": count for size, count in sorted(plans_by_size.items())}
        for name, tests in self.tests.items():
            shapes = Shapes(tests)
            met = set(map(shapes.find, problems))
            metrics[f"data/{name}/problems"] = len(tests)
            metrics[f"data/{name}/recur_up_to_renaming"] = sum(shapes.find(test) in met for test in tests)
        for size in sorted({size for size, _ in self._visited}):
            visited_by_world = {
                world: states for (world_size, world), states in self._visited.items() if world_size == size
            }
            totals = [count_states(states, world, self.max_states) for world, states in visited_by_world.items()]
            metrics[f"data/train/size_{size}/states"] = visited = sum(map(len, visited_by_world.values()))
            if all(totals):
                metrics[f"data/train/size_{size}/coverage"] = visited / sum(filter(None, totals))
        return metrics

    @cached_property
    def _excluded(self) -> Shapes:
        return Shapes(self._read(self.exclude, self.domain) if self.exclude else ())

    def _split_by_size(self, training_sizes: set[int], held_out_sizes: set[int]) -> dict[str, list[Problem]]:
        sets = {"test": [problem for problem in self.folder if self.size(problem) in training_sizes]}
        held_out = [problem for problem in self.folder if self.size(problem) in held_out_sizes]
        return sets | ({"ood": held_out} if held_out else {})

    def _read(self, path: str, domain: Domain | None = None) -> list[Problem]:
        return read_folder(self.files, Path(path).expanduser(), domain, self.max_nesting, self.max_grounding)

    def _draw(self, split: str, taken: set[Problem]) -> Iterator[Lesson]:
        rng = random.Random(f"{self.seed}/{split}")
        idle = 0
        starts = [] if self.generator else self._starts()
        if not (self.generator or starts):
            advice = f"Add others, or lower {setting('data.test_fraction')}"
            raise InputError(f"Each problem in {self.path} is held out, or equals one that is. {advice}.")
        tally = self.tally if split == "train" else Counter()
        maker = LessonMaker(self.plans, self.generator, self.solver, self.walk_steps, self._names, tally)
        while idle < PATIENCE:
            idle += AT_ONCE
            for problem, plan in maker.make(self._draw_problems(starts, rng), rng):
                names = {} if self.plans == "satisficing" else self._names(problem, rng)
                lesson = Lesson(problem, plan).renamed(names)
                if problem in self._excluded:
                    self.tally["excluded"] += split == "train"
                elif lesson.problem not in taken and self._may_be_in(split, lesson.problem):
                    if split == "train" and self.plans != "satisficing":  # those pass too many states to count
                        self._visit(problem, plan)
                    idle = 0
                    yield lesson
        raise InputError(
            f"Cannot draw more problems: {PATIENCE:,} in a row equal a held-out one, are excluded, or have no moves. "
            f"Add larger {setting('data.sizes')}, or hold out fewer in {setting('data.counts')}."
        )

    def _with_larger_problems_names(self, lessons: list[Lesson]) -> list[Lesson]:
        """Shift the numbers in some lessons, so that training meets every name of the out-of-distribution test."""
        rng = random.Random(f"{self.seed}/shift")
        most = most_of_each_letter(self.tests["ood"])
        return [
            lesson.renamed(shifted_names(lesson.problem, most, rng)) if rng.random() < SHIFTED_SHARE else lesson
            for lesson in lessons
        ]

    def _may_be_in(self, split: str, problem: Problem) -> bool:
        """Return whether a drawn problem may go to a split.

        Under canonical names a small size has few problems, and the held-out splits would take them all. So each may
        draw only from a fixed share of them.
        """
        if not self.canonical_names or split not in HELD_OUT_BUCKETS:
            return True
        return crc32(write_prompt(problem).encode()) % HASH_BUCKETS == HELD_OUT_BUCKETS[split]

    def _names(self, problem: Problem, rng: random.Random) -> dict[str, str]:
        """Return the names under which the model sees a drawn problem."""
        if self.canonical_names:
            return canonical_names(problem)
        return self.generator.names(problem, rng) if self.generator else {}

    def _starts(self) -> list[Problem]:
        """The folder's problems that training walks start from."""
        starts = [problem for problem in self.fitting_sets["test"] if problem not in self.tests["test"]]
        if self.split_version == 1:
            return starts
        if self.ood_sizes and "ood" not in self.folder_sets:
            raise self._lacks_sizes(f"{setting('data.ood_sizes')} names none of them")
        if not self.folder_sets["test"]:
            raise self._lacks_sizes(
                f"{setting('data.sizes')} and {setting('data.ood_sizes')} leave none of them to train on"
            )
        return starts

    def _pick_start(self, starts: list[Problem], rng: random.Random) -> Problem:
        """Draw a problem to start a walk from. With `sizes`, first a size is drawn, as it is for a generator."""
        if self.sizes and self.split_version > 1:
            present = {self.size(problem) for problem in starts}
            size = rng.choice([size for size in self.sizes if size in present])
            starts = [problem for problem in starts if self.size(problem) == size]
        return rng.choice(starts)

    def _lacks_sizes(self, fault: str) -> InputError:
        present = sorted({self.size(problem) for problem in self.folder})
        return InputError(f"The problems in {self.path} have the sizes {present}, and {fault}.")

    def _draw_problems(self, starts: list[Problem], rng: random.Random) -> list[Problem]:
        """Draw problems from the generator, or else from where walks on a folder's problems end."""
        if self.generator:
            return [self.generator.draw(rng.choice(self.sizes or ()), rng) for _ in range(AT_ONCE)]
        return [self._scramble(self._pick_start(starts, rng), rng) for _ in range(AT_ONCE)]

    def _scramble(self, problem: Problem, rng: random.Random) -> Problem:
        world = self.world(problem)
        path = world.wander(world.encode(problem.init), rng.randint(0, self.walk_steps[1]), rng)
        return replace(problem, init=world.facts.union(world.decode(path[-1][1]))) if path else problem

    def _visit(self, problem: Problem, plan: Plan) -> None:
        world = self.world(problem)
        self._visited[self.size(problem), world].update(world.replay(world.encode(problem.init), plan))
