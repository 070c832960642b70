"""A steering vector for any behaviour, from pairs of a wanted and an unwanted reply."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from datamodules.probing import ProbeSet
from datamodules.text.pairs import Preference
from modules.backbone.subject import Subject
from modules.evaluation.likelihood import encode_texts
from modules.probing import read_states, survey_layers
from modules.steering.learning import mean_difference
from modules.steering.vector import Steering


def encode_pairs(subject: Subject, pairs: Sequence[Preference]) -> ProbeSet:
    """Tokenise the pairs, to be read over each reply's tokens. Wanted and unwanted replies alternate."""
    sides = [side for pair in pairs for side in (pair.chosen, pair.rejected)]
    rows = encode_texts(subject, sides)
    pair_groups = [pair.opening if pair.chosen.prompt else index for index, pair in enumerate(pairs)]
    return ProbeSet(
        [row.ids for row in rows],
        {"wanted": [True, False] * len(pairs)},
        [slice(row.trained[0], None) for row in rows],
        [group for group in pair_groups for _ in range(2)],
        [side.completion or "" for side in sides],
    )


@dataclass(frozen=True)
class LearnedVector:
    """A difference of means, with its metrics.

    Attributes:
        steering: From all the pairs.
        results: They say how well such a difference tells held-out pairs apart at each layer.
        held_out: Whether each pair is held out. None is, if all have one prompt.
        without_held_out: The vector from the other pairs alone.
    """

    steering: Steering
    results: dict[str, float]
    held_out: list[bool]
    without_held_out: Steering


def learn_vector(subject: Subject, pairs: ProbeSet, layer: int, unprompted: ProbeSet | None = None) -> LearnedVector:
    """Return the difference of means at a layer. `pairs` comes from `encode_pairs`.

    If their two sides have different system prompts, those alone would tell them apart. The accuracy is then measured
    on `unprompted`, which has the same replies without them.
    """
    states = read_states(subject, pairs, batch_size=subject.batch_size)
    steering = mean_difference(subject, states[layer], layer)
    metrics = {
        "vector/n": len(pairs.examples) // 2,
        "vector/layer": layer,
        "vector/norm": steering.shifts[layer].norm().item(),
        "vector/state_norm": states[layer].norm(dim=1).median().item(),
    }
    held_out = np.zeros(len(pairs.examples), bool)
    if len(set(pairs.group_names())) > 1:
        scored_states = read_states(subject, unprompted, batch_size=subject.batch_size) if unprompted else states
        metrics |= survey_layers(scored_states, pairs, method="mean_difference").results
        [held_out] = pairs.splits()
    from_the_rest = mean_difference(subject, states[layer, np.flatnonzero(~held_out).tolist()], layer)
    return LearnedVector(steering, metrics, held_out[::2].tolist(), from_the_rest)
