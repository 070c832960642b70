"""Choosing a steering on validation templates, and scoring it beside its controls."""

from collections.abc import Sequence
from typing import Any, get_args

from torch import Tensor

from datamodules.beliefs.templates import Task
from modules.evaluation import measure_accuracy
from modules.evaluation.means import SCORE_DIFFERENCE, mean_with_interval

Settings = Sequence[tuple[str, dict[str, Any]]]  # each a method, and its values


def choose_setting(right: Tensor, settings: Settings, kind: str) -> int:
    """Return the index of a method's best setting, given the right answers, [settings, templates, belief, order].

    The best has the most with both beliefs right, then the most right, and then comes first.
    """
    places = [index for index, (method, _) in enumerate(settings) if method == kind]
    return max(places, key=lambda candidate: (right[candidate].all(1).sum().item(), right[candidate].sum().item()))


def score_steering(val: Tensor, test: Tensor, settings: Settings, chosen: dict[str, int]) -> dict[str, float]:
    """Score the chosen steerings beside their controls, given the right answers on each split.

    Both tensors are [steerings, templates, tasks, belief, order]: unsteered, each setting, and in `test` the random
    ones.
    """
    results: dict[str, float] = {}
    for kind, chosen_index in chosen.items():
        results |= {f"steer/{kind}/{key}": value for key, value in settings[chosen_index][1].items()}
        results[f"steer/{kind}/val/both"] = val[1 + chosen_index].all(2).float().mean().item()
    for task, task_correct in zip(get_args(Task), test.unbind(2), strict=True):
        picked = chosen | {f"{kind}_best_on_test": choose_setting(task_correct[1:], settings, kind) for kind in chosen}
        like_caa, like_iti = task_correct[1 + len(settings) :].chunk(2)
        methods = {"none": task_correct[:1], "random": like_caa, "random_iti": like_iti}
        for name, right in (methods | {name: task_correct[1 + index][None] for name, index in picked.items()}).items():
            metrics = _score(right.float(), right.all(2).float()) | (
                settings[picked[name]][1] if name in picked else {}
            )
            gains = (right.all(2).float().mean(0) - task_correct[0].all(1).float()).mean(1).tolist()
            metrics |= mean_with_interval("gain", gains, range(len(gains)), SCORE_DIFFERENCE) if name != "none" else {}
            results |= {f"steer/{name}/{task}/{key}": value for key, value in metrics.items()}
    return results


def _score(right: Tensor, both: Tensor) -> dict[str, float]:
    """Return the accuracies, given [directions, templates, belief, order] and, for both beliefs, [directions,
    templates, order].
    """
    metrics: dict[str, float] = {"n": right.shape[1]}
    for name, correct in {"true": right[:, :, 0], "false": right[:, :, 1], "both": both}.items():
        accuracy = measure_accuracy(
            correct.mean(0).flatten().tolist(), [index // 2 for index in range(2 * right.shape[1])]
        )
        metrics |= accuracy.results(name)
    by_place = right.mean((0, 1))  # the right answer is `a` on the diagonal
    return metrics | {"first_option": 0.5 + (2 * by_place.trace() - by_place.sum()).item() / 4}
