"""Choosing a steering on validation templates, and scoring it beside its controls."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, get_args

from torch import Tensor

from datamodules.beliefs.templates import Task
from modules.evaluation import SCORE, mean_with_interval, measure_accuracy, paired_difference
from modules.evaluation.rotations import log_prob_of_first
from modules.steering.search import Settings

Mode = Literal["rotated", "likelihood"]


@dataclass(frozen=True)
class Answers:
    """A model's answers on one task, under several steerings.

    Attributes:
        margins: The right letter's logit less the wrong one's, [steerings, templates, belief, order].
        mode: `rotated` makes one answer of a question's two orders. Under `likelihood` each order is an answer.
    """

    margins: Tensor
    mode: Mode

    def __getitem__(self, steerings: slice | list[int]) -> "Answers":
        return replace(self, margins=self.margins[steerings])

    @property
    def log_probs(self) -> Tensor:
        """The right option's, [steerings, templates, belief, answers]."""
        return log_prob_of_first(self.margins.unsqueeze(-2 if self.mode == "rotated" else -1))

    @property
    def right(self) -> Tensor:
        """1 where the right option is the likelier, [steerings, templates, belief, answers]."""
        return (self.log_probs > math.log(0.5)).float()

    @property
    def both(self) -> Tensor:
        """1 where it is so for the true and the false belief, [steerings, templates, answers]."""
        return self.right.prod(2)

    @property
    def first_option(self) -> float:
        """The share of the prompts on which `a` is the likelier letter."""
        by_place = (self.margins > 0).float().mean((0, 1))  # the right answer is `a` on the diagonal
        return 0.5 + (2 * by_place.trace() - by_place.sum()).item() / 4


def choose_setting(answers: Answers, settings: Settings, method: str) -> int:
    """Return the index of a method's best setting, given the answers unsteered and then under each setting.

    The best has the most with both beliefs right, then the most right, and then the highest log-probability.
    """

    def merit(index: int) -> list[float]:
        steered = answers[[1 + index]]
        return [scores.sum().item() for scores in (steered.both, steered.right, steered.log_probs)]

    return max((index for index, (name, _) in enumerate(settings) if name == method), key=merit)


def score_steering(
    val: Answers, test: Sequence[Answers], settings: Settings, chosen: dict[str, int]
) -> dict[str, float]:
    """Score the chosen steerings beside their controls.

    Args:
        val: Unsteered, and then under each setting.
        test: For each task likewise, and then under the random directions like CAA's and like ITI's.
        settings: All that were tried.
        chosen: The index of each method's setting.
    """
    results: dict[str, float] = {}
    for method, index in chosen.items():
        results |= {f"steer/{method}/{key}": value for key, value in settings[index][1].items()}
        results[f"steer/{method}/val/both"] = val.both[1 + index].mean().item()
    for task, answers in zip(get_args(Task), test, strict=True):
        picked = chosen | {f"{method}_best_on_test": choose_setting(answers, settings, method) for method in chosen}
        like_caa, like_iti = answers.margins[1 + len(settings) :].chunk(2)
        unsteered = answers[:1]
        steered = {"random": replace(answers, margins=like_caa), "random_iti": replace(answers, margins=like_iti)}
        steered |= {name: answers[[1 + index]] for name, index in picked.items()}
        metrics = {"none": _score(unsteered)}
        metrics |= {name: _score(own) | _gains(own, unsteered) for name, own in steered.items()}
        for name, index in picked.items():
            metrics[name] |= settings[index][1]
        results |= {f"steer/{name}/{task}/{key}": value for name in metrics for key, value in metrics[name].items()}
    return results


def _score(answers: Answers) -> dict[str, float]:
    """Return the accuracies and the right option's log-probability, as means over the steerings."""
    right = answers.right
    metrics: dict[str, float] = {"n": right.shape[1], "first_option": answers.first_option}
    templates = [template for template in range(right.shape[1]) for _ in range(right.shape[3])]
    for name, correct in {"true": right[:, :, 0], "false": right[:, :, 1], "both": answers.both}.items():
        metrics |= measure_accuracy(correct.mean(0).flatten().tolist(), templates).results(name)
    return metrics | mean_with_interval("log_prob", _by_template(answers.log_probs))


def _gains(steered: Answers, unsteered: Answers) -> dict[str, float]:
    in_both = paired_difference("gain", _by_template(steered.both), _by_template(unsteered.both), bounds=SCORE)
    return in_both | paired_difference(
        "log_prob_gain", _by_template(steered.log_probs), _by_template(unsteered.log_probs)
    )


def _by_template(scores: Tensor) -> list[float]:
    return scores.transpose(0, 1).flatten(1).mean(1).tolist()
