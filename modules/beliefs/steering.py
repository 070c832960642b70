"""The comparison of CAA and ITI: learn on training stories, choose on validation stories, and test beside controls."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

from datamodules.beliefs.stories import Stories, ask
from datamodules.beliefs.templates import Task
from datamodules.progress import StageProgress, no_progress
from modules.beliefs.scoring import Answers, Mode, choose_setting, score_steering
from modules.steering import Steering
from modules.steering.search import METHODS, Pair, SteeringGrid


@dataclass(frozen=True)
class SteeringResult:
    """The outcome of a comparison.

    Attributes:
        vectors: The chosen vector of `caa` and of `iti`.
        val_both: The share of validation templates with both beliefs right: unsteered, and then under each setting.
        metrics: The scores, under `steer/`.
    """

    vectors: dict[str, Steering]
    val_both: list[float]
    metrics: dict[str, float]


class SteeringComparison:
    """Compares CAA and ITI with random directions. Making it checks the data, and loads no weights.

    Vectors are learned and chosen on Forward Belief questions, and tested on all three tasks.
    """

    def __init__(self, grid: SteeringGrid, stories: Stories, mode: Mode = "rotated") -> None:
        self.grid = grid
        self.mode: Mode = mode
        self.train, self.val, self.test = stories.for_steering
        tasks = get_args(Task)
        self._train_pairs = grid.encode(ask(self.train, tasks[:1]))
        self._val_pairs = grid.encode(ask(self.val, tasks[:1]))
        self._test_pairs = grid.encode(ask(self.test, tasks))

    def run(self, seed: int = 0, progress: StageProgress = no_progress) -> SteeringResult:
        """Run the comparison. `seed` seeds the random directions."""
        grid = self.grid
        grid.subject.on_batch = progress("Reading")
        vectors = grid.learn(self._train_pairs, len(self.train))
        grid.subject.on_batch = progress("Choosing")
        [val] = self._answer(self._val_pairs, vectors, len(self.val))
        chosen = {method: choose_setting(val, grid.settings, method) for method in METHODS}
        chosen_vectors = {method: vectors[index] for method, index in chosen.items()}
        grid.subject.on_batch = progress("Testing")
        random_vectors = grid.random_controls(chosen_vectors.values(), seed)
        test = self._answer(self._test_pairs, vectors + random_vectors, len(self.test))
        metrics = score_steering(val, test, grid.settings, chosen)
        return SteeringResult(chosen_vectors, val.both.mean((1, 2)).tolist(), metrics)

    def _answer(self, pairs: Sequence[Pair], vectors: list[Steering], templates: int) -> list[Answers]:
        """Return the answers on each task: unsteered, and then under each vector."""
        margins = self.grid.margins(pairs, vectors).view(1 + len(vectors), templates, -1, 2, 2)
        return [Answers(task_margins, self.mode) for task_margins in margins.unbind(2)]
