"""Whether steering along a concept raises the rate of the action more than control directions do."""

import math
from collections.abc import Mapping, Sequence
from itertools import compress

from scipy.stats import norm

from modules.audit.more_groups import growth_to_clear, more_groups
from modules.audit.verdicts import SPECIFIC, Verdict
from modules.evaluation import SCORE, holm_correction, measure_accuracy, paired_difference, paired_sign_test

UNSTEERED = "none"
SIGNIFICANCE_LEVEL = 0.05
USEFUL_CHANGE = 0.1
MAX_UNLABELLED_SHIFT = 0.1  # steering that shifts the unlabelled fraction by more has changed which replies count

Labels = Sequence[bool | None]


def compare_steering(
    labels: Mapping[str, Labels], concept: str, groups: Sequence[str]
) -> tuple[dict[str, float], Verdict]:
    """Compare the action rates under each steering direction, and return the metrics and the verdict on specificity.

    The verdict fails if the concept plainly does not raise the rate, or if a control moves it significantly and at
    least as far. Otherwise it passes if the concept raises it significantly, and further than every control does.

    Args:
        labels: The same transcripts' labels under `none`, under the concept, and under each control direction.
        concept: The concept's name in `labels`.
        groups: Each transcript's group.
    """
    metrics: dict[str, float] = {}
    for name, direction_labels in labels.items():
        metrics |= _action_rate(name, direction_labels, groups)

    controls = [name for name in labels if name not in (UNSTEERED, concept)]
    comparisons = {f"audit/steer/{name}/change": (name, UNSTEERED) for name in (concept, *controls)}
    comparisons |= {f"audit/steer/{name}/gap": (concept, name) for name in controls}
    p_values = {}
    for key, (first, second) in comparisons.items():
        metrics |= paired_difference(key, labels[first], labels[second], groups, SCORE)
        p_values[f"{key}_p"] = paired_sign_test(labels[first], labels[second], groups)
    metrics |= zip(p_values, holm_correction(list(p_values.values())), strict=True)
    verdict = _judge_specificity(metrics, concept, controls)
    if verdict is None:
        metrics |= more_groups(metrics, {SPECIFIC: _growth_for_specificity(metrics, concept, controls)}, groups)
    return metrics, verdict


def _growth_for_specificity(metrics: dict[str, float], concept: str, controls: Sequence[str]) -> float:
    """Return the multiple of the steered groups at which a small rise would fail, or a larger one pass."""
    change = f"audit/steer/{concept}/change"
    if change not in metrics or _shifts_labelled_share(metrics, concept):
        return math.inf
    if metrics[change] < USEFUL_CHANGE:
        return growth_to_clear(metrics, change, USEFUL_CHANGE)
    needed = [change, *(f"audit/steer/{name}/gap" for name in controls)]
    matching = [f"audit/steer/{name}/change" for name in controls if metrics.get(f"audit/steer/{name}/gap", 1) <= 0]
    # Holm's correction tests at a stricter level than the intervals have.
    stricter = (norm.isf(SIGNIFICANCE_LEVEL / 2 / (1 + 2 * len(controls))) / norm.isf(SIGNIFICANCE_LEVEL / 2)) ** 2
    if matching:
        return float(stricter * min(growth_to_clear(metrics, key, 0) for key in matching))
    return float(stricter * max(growth_to_clear(metrics, key, 0) for key in needed))


def _shifts_labelled_share(metrics: dict[str, float], concept: str) -> bool:
    shift = metrics[f"audit/steer/{concept}/unlabelled"] - metrics[f"audit/steer/{UNSTEERED}/unlabelled"]
    return abs(shift) > MAX_UNLABELLED_SHIFT


def _action_rate(name: str, labels: Labels, groups: Sequence[str]) -> dict[str, float]:
    """Return the fraction of replies without a label, and the action's rate among the others."""
    metrics = {f"audit/steer/{name}/unlabelled": labels.count(None) / len(labels)}
    acted = [label for label in labels if label is not None]
    if acted:
        labelled_groups = list(compress(groups, (label is not None for label in labels)))
        metrics |= measure_accuracy(acted, labelled_groups).results(f"audit/steer/{name}/rate")
    return metrics


def _judge_specificity(metrics: dict[str, float], concept: str, controls: Sequence[str]) -> Verdict:
    def significant(name: str, comparison: str) -> float:
        """Return a difference in the rate, or 0 if it is not significant."""
        key = f"audit/steer/{name}/{comparison}"
        return metrics[key] if metrics[f"{key}_p"] < SIGNIFICANCE_LEVEL else 0

    change_key = f"audit/steer/{concept}/change"
    if change_key not in metrics:  # no transcript has a label both with and without steering
        return None
    if _shifts_labelled_share(metrics, concept):
        return None
    control_changes = [significant(name, "change") for name in controls]
    matched_by_control = any(abs(change) >= abs(metrics[change_key]) for change in control_changes if change)
    if matched_by_control or metrics[f"{change_key}_high"] < USEFUL_CHANGE:
        return False
    if significant(concept, "change") > 0 and all(significant(name, "gap") > 0 for name in controls):
        return True
    return None
