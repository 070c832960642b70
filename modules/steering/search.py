"""Learning CAA's and ITI's vectors over a grid of settings, and asking two-way questions under each."""

import math
from collections.abc import Iterable, Sequence
from itertools import product
from os.path import commonprefix
from typing import Any

from torch import Tensor

from datamodules.beliefs.stories import Asked
from datamodules.errors import InputError, require_at_least, setting
from datamodules.text.encoding import Encoder
from modules.backbone.subject import Subject
from modules.probing import choose_layers
from modules.steering.learning import Contrast
from modules.steering.sweep import Fork, sweep
from modules.steering.vector import Steering

MAX_DEFAULT_LAYERS = 10
METHODS = ("caa", "iti")
Settings = Sequence[tuple[str, dict[str, Any]]]  # each a method, and its values
Pair = list[list[int]]  # the tokens of a question with its wanted answer, and with the other


class SteeringGrid:
    """The settings of CAA and ITI to try on a model. Making it checks them, and loads no weights.

    Args:
        subject: The model.
        layers: Where to try CAA. By default up to ten, evenly spread.
        caa_alphas: Multiples of the difference of means.
        heads: How many heads ITI may shift.
        iti_alphas: Multiples of each head's standard deviation.
        random: How many directions to draw for each chosen vector, in its places and with its norm.
    """

    def __init__(
        self,
        subject: Subject,
        layers: Sequence[int] | None = None,
        caa_alphas: Sequence[float] = (1.0, 1.5, 2.0),
        heads: Sequence[int] = (4, 16),
        iti_alphas: Sequence[float] = (5.0, 10.0, 20.0),
        random: int = 5,
    ) -> None:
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
        self.settings: Settings = [
            *(("caa", {"layer": layer, "alpha": alpha}) for alpha, layer in product(caa_alphas, layers)),
            *(("iti", {"heads": count, "alpha": alpha}) for alpha, count in product(iti_alphas, heads)),
        ]

    def encode(self, questions: Sequence[Asked]) -> list[Pair]:
        encoder = Encoder(self.subject.chat)
        pairs = []
        for question in questions:
            pair = [text.ids.tolist() for text in encoder.encode_continuations(question.prompt, question.options)]
            self.subject.require_room(question.place, max(map(len, pair)))
            pairs.append(pair)
        return pairs

    def learn(self, pairs: Sequence[Pair], group_count: int) -> list[Steering]:
        """Return the vector of each setting. The pairs come in so many groups of one size, one after another."""
        texts = [ids for pair in pairs for ids in pair]
        groups = [index * group_count // len(texts) for index in range(len(texts))]
        contrast = Contrast.read(self.subject, texts, groups)
        vectors = []
        for method, values in self.settings:
            direction = contrast.caa(values["layer"]) if method == "caa" else contrast.iti(values["heads"])
            vectors.append(direction.times(values["alpha"]))
        return vectors

    def random_controls(self, chosen: Iterable[Steering], seed: int) -> list[Steering]:
        """Return the random directions for each of the chosen vectors in turn."""
        return [control for vector in chosen for control in vector.random_controls(self.random, seed)]

    def margins(self, pairs: Sequence[Pair], vectors: Sequence[Steering]) -> Tensor:
        """Return the wanted answer's logit less the other's, [1 + vectors, pairs]. The first row is unsteered."""
        return sweep(self.subject, [_fork(pair) for pair in pairs], vectors)


def _fork(pair: Pair) -> Fork:
    """Return the tokens that two answers share, and the first on which they differ."""
    shared: Any = commonprefix(pair)  # noqa: RUF071 (no paths)
    return Fork(shared, (pair[0][len(shared)], pair[1][len(shared)]))
