"""The six methods' measures, each with its paired difference from CoSToM."""

from typing import Any

from modules.evaluation import measure_accuracy
from modules.evaluation.means import SCORE, SCORE_DIFFERENCE, Bounds, mean_with_interval

Ratings = dict[str, dict[str, list[float | None]]]  # by measure and method, one for each context


def compare_methods(
    stages: dict[str, dict[str, float]], records: dict[str, list[Any]], ratings: Ratings
) -> dict[str, float]:
    """Return the study's metrics, from each method's results and records as `generate` wrote them."""
    first = records["costom"]
    groups = [record["conversation"] for record in first]
    likelihoods: dict[str, Any] = {
        method: [record["log_prob"] / record["tokens"] for record in rows] for method, rows in records.items()
    }
    results = {
        f"{method}/{key.removeprefix('generate/')}": value
        for method, stage_results in stages.items()
        for key, value in stage_results.items()
    }
    for end in ("", "_low", "_high"):
        results |= {
            f"{method}/bdi_accuracy{end}": stage_results[f"bdi/accuracy{end}"]
            for method, stage_results in stages.items()
        }
    for measure, methods in ({"log_likelihood": likelihoods} | ratings).items():
        bounds, gap_bounds = (SCORE, SCORE_DIFFERENCE) if measure in ratings else (None, None)
        for method, values in methods.items():
            differences = [
                None if value is None or reference is None else value - reference
                for value, reference in zip(values, methods["costom"], strict=True)
            ]
            results |= _mean(f"{method}/{measure}", values, groups, bounds)
            results[f"{method}/{measure}_missing"] = values.count(None)
            if method != "costom":
                results |= _mean(f"{method}/{measure}_minus_costom", differences, groups, gap_bounds)
    offers = {method: [record["offer_fits"] for record in rows] for method, rows in records.items()}
    offers |= {control: [record[f"{control}_offer_fits"] for record in first] for control in ("real", "parrot")}
    for method, fits in offers.items():
        results[f"{method}/offers"] = len(with_offer := [index for index, fit in enumerate(fits) if fit is not None])
        if with_offer:
            results |= measure_accuracy(
                [fits[position] for position in with_offer], [groups[position] for position in with_offer]
            ).results(f"{method}/offer_fit")
    return results


def _mean(key: str, values: list[float | None], groups: list[str], bounds: Bounds | None) -> dict[str, float]:
    kept = [(value, group) for value, group in zip(values, groups, strict=True) if value is not None]
    return mean_with_interval(key, [value for value, _ in kept], [group for _, group in kept], bounds)
