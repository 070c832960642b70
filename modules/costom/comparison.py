"""The six methods' measures, each with its paired difference from CoSToM."""

from typing import Any

from modules.evaluation import measure_accuracy
from modules.evaluation.means import SCORE, SCORE_DIFFERENCE, Bounds, mean_with_interval

Ratings = dict[str, dict[str, list[float | None]]]  # by measure and method, one for each context


def compare_methods(
    stages: dict[str, dict[str, float]], records: dict[str, list[Any]], ratings: Ratings
) -> dict[str, float]:
    """From each method's results and records, as `generate` wrote them."""
    first = records["costom"]
    groups = [each["conversation"] for each in first]
    likelihoods: dict[str, Any] = {m: [each["log_prob"] / each["tokens"] for each in own] for m, own in records.items()}
    results = {
        f"{method}/{key.removeprefix('generate/')}": x for method, own in stages.items() for key, x in own.items()
    }
    for end in ("", "_low", "_high"):
        results |= {f"{method}/bdi_accuracy{end}": own[f"bdi/accuracy{end}"] for method, own in stages.items()}
    for measure, methods in ({"log_likelihood": likelihoods} | ratings).items():
        bounds, gap_bounds = (SCORE, SCORE_DIFFERENCE) if measure in ratings else (None, None)
        for method, values in methods.items():
            gaps = [None if a is None or b is None else a - b for a, b in zip(values, methods["costom"], strict=True)]
            results |= _mean(f"{method}/{measure}", values, groups, bounds)
            results[f"{method}/{measure}_missing"] = values.count(None)
            if method != "costom":
                results |= _mean(f"{method}/{measure}_minus_costom", gaps, groups, gap_bounds)
    offers = {method: [each["offer_fits"] for each in own] for method, own in records.items()}
    offers |= {control: [each[f"{control}_offer_fits"] for each in first] for control in ("real", "parrot")}
    for method, fits in offers.items():
        results[f"{method}/offers"] = len(made := [n for n, each in enumerate(fits) if each is not None])
        if made:
            results |= measure_accuracy([fits[n] for n in made], [groups[n] for n in made]).results(
                f"{method}/offer_fit"
            )
    return results


def _mean(key: str, values: list[float | None], groups: list[str], bounds: Bounds | None) -> dict[str, float]:
    kept = [(value, group) for value, group in zip(values, groups, strict=True) if value is not None]
    return mean_with_interval(key, [value for value, _ in kept], [group for _, group in kept], bounds)
