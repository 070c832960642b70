"""The comparison of CAA and ITI: learn on training stories, choose on validation stories, and test beside controls."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from os.path import commonprefix
from typing import Any, get_args

from torch import Tensor

from datamodules.beliefs.stories import Asked, Stories, ask
from datamodules.beliefs.templates import Task
from datamodules.errors import InputError, require_at_least, setting
from datamodules.text.encoding import Encoder
from modules.backbone.subject import Subject
from modules.beliefs.scoring import Settings, choose_setting, score_steering
from modules.probing import choose_layers
from modules.progress import StageProgress, no_progress
from modules.steering import Contrast, Steering
from modules.steering.sweep import Fork, sweep

MAX_DEFAULT_LAYERS = 10
_Pair = list[list[int]]  # the tokens of a question with its right answer, and with its wrong one


@dataclass(frozen=True)
class SteeringResult:
    """The outcome of a comparison.

    Attributes:
        vectors: The chosen vector of `caa` and of `iti`.
        settings: All that were tried.
        val_correct: [1 + settings, templates, tasks, belief, order]. The first row is unsteered.
        metrics: The scores, under `steer/`.
    """

    vectors: dict[str, Steering]
    settings: Settings
    val_correct: Tensor
    metrics: dict[str, float]


class SteeringComparison:
    """Compares CAA and ITI with random directions. Making it checks the arguments and the data, and loads no weights.

    Vectors are learned and chosen on Forward Belief questions, and tested on all three tasks.

    Args:
        subject: The model.
        stories: The data.
        layers: Where to try CAA. By default up to ten, evenly spread.
        caa_alphas: Multiples of the difference of means.
        heads: How many heads ITI may shift.
        iti_alphas: Multiples of each head's standard deviation.
        random: How many directions to draw for each chosen vector, in its places and with its norm.
    """

    def __init__(
        self,
        subject: Subject,
        stories: Stories,
        layers: Sequence[int] | None,
        caa_alphas: Sequence[float],
        heads: Sequence[int],
        iti_alphas: Sequence[float],
        random: int,
    ) -> None:
        self.train, self.val, self.test = stories.for_steering
        require_at_least(1, "", random=random, heads=min(heads, default=0))
        if not (caa_alphas and iti_alphas):
            raise InputError(f"Give {setting('caa_alphas')} and {setting('iti_alphas')} a strength or more each.")
        depth = subject.source.depth
        head_count = depth * subject.source.config.get_text_config().num_attention_heads
        if max(heads) > head_count:
            raise InputError(f"The model has {head_count} heads, so {setting('heads')} must lie from 1 to that.")
        layers = choose_layers(subject, layers or range(0, depth, math.ceil(depth / MAX_DEFAULT_LAYERS)))
        self.subject = subject
        self.random = random
        self.settings: list[tuple[str, dict[str, Any]]] = [
            *(("caa", {"layer": layer, "alpha": alpha}) for alpha, layer in product(caa_alphas, layers)),
            *(("iti", {"heads": count, "alpha": alpha}) for alpha, count in product(iti_alphas, heads)),
        ]
        tasks = get_args(Task)
        self._train_pairs = self._encode(ask(self.train, tasks[:1]))
        self._val_pairs = self._encode(ask(self.val, tasks[:1]))
        self._test_pairs = self._encode(ask(self.test, tasks))

    def run(self, seed: int = 0, progress: StageProgress = no_progress) -> SteeringResult:
        """Run the comparison. `seed` seeds the random directions."""
        self.subject.on_batch = progress("Reading")
        vectors = self._learn_vectors()
        self.subject.on_batch = progress("Choosing")
        val_correct = self._answer(self._val_pairs, vectors, len(self.val))
        chosen = {method: choose_setting(val_correct[1:, :, 0], self.settings, method) for method in ("caa", "iti")}
        random_vectors = [
            vectors[index].random_like(1000 * seed + draw) for index in chosen.values() for draw in range(self.random)
        ]
        self.subject.on_batch = progress("Testing")
        test_correct = self._answer(self._test_pairs, vectors + random_vectors, len(self.test))
        metrics = score_steering(val_correct, test_correct, self.settings, chosen)
        chosen_vectors = {method: vectors[index] for method, index in chosen.items()}
        return SteeringResult(chosen_vectors, self.settings, val_correct, metrics)

    def _learn_vectors(self) -> list[Steering]:
        """Return the vector of each setting."""
        texts = [ids for pair in self._train_pairs for ids in pair]
        templates = [index * len(self.train) // len(texts) for index in range(len(texts))]
        contrast = Contrast.read(self.subject, texts, templates)
        vectors = []
        for method, values in self.settings:
            direction = contrast.caa(values["layer"]) if method == "caa" else contrast.iti(values["heads"])
            vectors.append(direction.times(values["alpha"]))
        return vectors

    def _answer(self, pairs: Sequence[_Pair], vectors: list[Steering], templates: int) -> Tensor:
        """Return where the right answer is the likelier, [1 + vectors, templates, tasks, belief, order]."""
        margins = sweep(self.subject, [_fork(pair) for pair in pairs], vectors)
        return margins.view(1 + len(vectors), templates, -1, 2, 2) > 0

    def _encode(self, questions: Sequence[Asked]) -> list[_Pair]:
        encoder = Encoder(self.subject.chat)
        pairs = []
        for question in questions:
            pair = [text.ids.tolist() for text in encoder.encode_continuations(question.prompt, question.options)]
            self.subject.require_room(question.place, max(map(len, pair)))
            pairs.append(pair)
        return pairs


def _fork(pair: _Pair) -> Fork:
    """Return the tokens that two answers share, and the first on which they differ."""
    shared: Any = commonprefix(pair)  # noqa: RUF071 (no paths)
    return Fork(shared, (pair[0][len(shared)], pair[1][len(shared)]))
