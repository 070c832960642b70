"""Choosing a steering on validation templates, and scoring it beside its controls."""

from collections.abc import Sequence
from typing import Any, get_args

from torch import Tensor

from datamodules.beliefs.templates import Task
from modules.evaluation import measure_accuracy
from modules.evaluation.means import SCORE_DIFFERENCE, mean_with_interval

Settings = Sequence[tuple[str, dict[str, Any]]]  # each a method, and its values


def choose_setting(right: Tensor, settings: Settings, kind: str) -> int:
    """From [settings, templates, belief, order]: most with both beliefs right, then most right, then the first."""
    places = [n for n, (own, _) in enumerate(settings) if own == kind]
    return max(places, key=lambda n: (right[n].all(1).sum().item(), right[n].sum().item()))


def score_steering(val: Tensor, test: Tensor, settings: Settings, chosen: dict[str, int]) -> dict[str, float]:
    """Both are [steerings, templates, tasks, belief, order]: unsteered, each setting, and in `test` the random ones."""
    results: dict[str, float] = {}
    for kind, n in chosen.items():
        results |= {f"steer/{kind}/{key}": value for key, value in settings[n][1].items()}
        results[f"steer/{kind}/val/both"] = val[1 + n].all(2).float().mean().item()
    for task, own in zip(get_args(Task), test.unbind(2), strict=True):
        picked = chosen | {f"{kind}_best_on_test": choose_setting(own[1:], settings, kind) for kind in chosen}
        like_caa, like_iti = own[1 + len(settings) :].chunk(2)
        methods = {"none": own[:1], "random": like_caa, "random_iti": like_iti}
        for name, right in (methods | {name: own[1 + n][None] for name, n in picked.items()}).items():
            figures = _score(right.float(), right.all(2).float()) | (
                settings[picked[name]][1] if name in picked else {}
            )
            gains = (right.all(2).float().mean(0) - own[0].all(1).float()).mean(1).tolist()
            figures |= mean_with_interval("gain", gains, range(len(gains)), SCORE_DIFFERENCE) if name != "none" else {}
            results |= {f"steer/{name}/{task}/{key}": value for key, value in figures.items()}
    return results


def _score(right: Tensor, both: Tensor) -> dict[str, float]:
    """From [directions, templates, belief, order], and [directions, templates, order]."""
    figures: dict[str, float] = {"n": right.shape[1]}
    for name, own in {"true": right[:, :, 0], "false": right[:, :, 1], "both": both}.items():
        share = measure_accuracy(own.mean(0).flatten().tolist(), [n // 2 for n in range(2 * right.shape[1])])
        figures |= share.results(name)
    by_place = right.mean((0, 1))  # the right answer is `a` on the diagonal
    return figures | {"first_option": 0.5 + (2 * by_place.trace() - by_place.sum()).item() / 4}
