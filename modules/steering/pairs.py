"""A steering vector for any behaviour, from pairs of a wanted and an unwanted reply."""

from collections.abc import Sequence

from datamodules.errors import InputError
from datamodules.probing import ProbeSet
from datamodules.text.encoding import Encoder
from datamodules.text.pairs import Preference
from modules.backbone.subject import Subject
from modules.probing import read_states, survey_layers
from modules.steering.learning import mean_difference
from modules.steering.vector import Steering


def encode_pairs(subject: Subject, pairs: Sequence[Preference]) -> ProbeSet:
    """Tokenise the pairs, to be read over each reply's tokens. Wanted and unwanted replies alternate."""
    sides = [side for pair in pairs for side in (pair.chosen, pair.rejected)]
    rows = list(Encoder(subject.chat).encode(sides))
    for side, row in zip(sides, rows, strict=True):
        subject.require_room(side.place, len(row.ids))
        if not len(row.trained):
            raise InputError(f"{side.place}: there is no token to read.")
    pair_groups = [pair.opening if pair.chosen.prompt else index for index, pair in enumerate(pairs)]
    return ProbeSet(
        [row.ids for row in rows],
        {"wanted": [True, False] * len(pairs)},
        [slice(row.trained[0], None) for row in rows],
        [group for group in pair_groups for _ in range(2)],
        [side.completion or "" for side in sides],
    )


def learn_vector(subject: Subject, pairs: ProbeSet, layer: int) -> tuple[Steering, dict[str, float]]:
    """Return the difference of means at a layer, and its metrics. `pairs` comes from `encode_pairs`.

    The metrics say how well such a difference tells held-out pairs apart at each layer, if there are any to hold out.
    """
    states = read_states(subject, pairs, batch_size=subject.batch_size)
    steering = mean_difference(subject, states[layer], layer)
    metrics = {
        "vector/n": len(pairs.examples) // 2,
        "vector/layer": layer,
        "vector/norm": steering.shifts[layer].norm().item(),
        "vector/state_norm": states[layer].norm(dim=1).median().item(),
    }
    if len(set(pairs.group_names())) > 1:
        metrics |= survey_layers(states, pairs, method="mean_difference").results
    return steering, metrics
