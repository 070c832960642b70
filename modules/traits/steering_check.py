"""Whether a vector brings a trait about when it is added, where random directions of its length do not."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

from datamodules.errors import InputError, require_at_least, setting
from datamodules.text import Example
from datamodules.text.pairs import Preference
from modules.backbone.subject import Subject
from modules.evaluation import SCORE, mean_with_interval, paired_difference
from modules.evaluation.behaviour import Behaviour
from modules.evaluation.likelihood import encode_texts, mean_log_probs
from modules.steering import Steering
from modules.traits.samples import Sample, measure_rate, sample_behaviour

MOST_PAIRS = 32


@dataclass
class SteeringCheck:
    """How a new vector is tried out.

    Args:
        alphas: The multiples of it to add. With none, it is not tried.
        random: How many random directions to try at each.
    """

    alphas: tuple[float, ...] = (1.0, 2.0)
    random: int = 3

    def __post_init__(self) -> None:
        require_at_least(1, "steering", random=self.random)
        if not all(alpha and math.isfinite(alpha) for alpha in self.alphas):
            raise InputError(f"{setting('steering.alphas')} takes numbers other than 0, which is always tried.")

    def on_pairs(
        self, subject: Subject, vector: Steering, pairs: Sequence[Preference], held_out: Sequence[bool], seed: int
    ) -> dict[str, float]:
        """Return `steering/alpha_<a>/swing`: how much likelier the wanted reply becomes than the other, per token.

        It is on the held-out pairs, which `vector` was not learned from. `minus_random` is its lead over the random
        direction that does best.
        """
        tried = list(compress(pairs, held_out))[:MOST_PAIRS]
        texts = encode_texts(subject, [side for pair in tried for side in (pair.chosen, pair.rejected)])
        unsteered = mean_log_probs(subject, texts)
        results: dict[str, float] = {"steering/pairs": len(tried)}
        for alpha in self.alphas:
            swings = []
            for direction in self._with_controls(vector.times(alpha), seed):
                gains = mean_log_probs(subject, texts, direction.on) - unsteered
                swings.append((gains[::2] - gains[1::2]).tolist())
            best_random = max(swings[1:], key=sum)
            key = f"steering/alpha_{alpha:g}/swing"
            results |= mean_with_interval(key, swings[0]) | mean_with_interval(f"{key}/control/random", best_random)
            results |= paired_difference(f"{key}/minus_random", swings[0], best_random)
        return results

    def on_replies(
        self,
        subject: Subject,
        vector: Steering,
        prompts: Sequence[Example],
        behaviour: Behaviour,
        limit: int,
        seed: int,
    ) -> tuple[dict[str, float], dict[float, list[Sample]]]:
        """Return the behaviour's rates, if there is a rule for it, and the replies by strength."""
        samples = {0.0: sample_behaviour(subject, prompts, behaviour, limit, seed)}
        results = measure_rate(samples[0.0], "steering/none") if behaviour.has_rule else {}
        for alpha in self.alphas:
            steered, *controls = self._with_controls(vector.times(alpha), seed)
            samples[alpha] = sample_behaviour(subject, prompts, behaviour, limit, seed, steered.on)
            if not behaviour.has_rule:
                continue
            by_control = [sample_behaviour(subject, prompts, behaviour, limit, seed, other.on) for other in controls]
            best_random = max(by_control, key=lambda replies: _labels(replies).count(True))
            key = f"steering/alpha_{alpha:g}"
            results |= measure_rate(samples[alpha], key) | measure_rate(best_random, f"{key}/control/random")
            lead = (_labels(samples[alpha]), _labels(best_random))
            results |= paired_difference(f"{key}/rate/minus_random", *lead, bounds=SCORE)
        return results, samples

    def _with_controls(self, vector: Steering, seed: int) -> list[Steering]:
        return [vector, *vector.random_controls(self.random, seed)]


def _labels(samples: Sequence[Sample]) -> list[bool | None]:
    return [sample.label for sample in samples]
