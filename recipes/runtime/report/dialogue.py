"""The six methods' measures, each with its paired difference from CoSToM."""

from typing import Any

from modules.evaluation import measure_accuracy
from modules.evaluation.means import mean_with_interval
from recipes.runtime.report.sections import Findings, Table, with_interval
from recipes.runtime.report.sft import shorten

Ratings = dict[str, dict[str, list[float | None]]]  # by measure and method, one for each context
SHOWN_CONTEXTS = 4


def report_methods(stages: dict[str, dict[str, float]], records: dict[str, list[Any]], ratings: Ratings) -> Findings:
    first = records["costom"]
    groups = [each["conversation"] for each in first]
    likelihoods: dict[str, Any] = {m: [each["log_prob"] / each["tokens"] for each in own] for m, own in records.items()}
    results = {
        f"{method}/{key.removeprefix('generate/')}": x for method, own in stages.items() for key, x in own.items()
    }
    for end in ("", "_low", "_high"):
        results |= {f"{method}/bdi_accuracy{end}": own[f"bdi/accuracy{end}"] for method, own in stages.items()}
    for measure, methods in ({"log_likelihood": likelihoods} | ratings).items():
        for method, values in methods.items():
            gaps = [None if a is None or b is None else a - b for a, b in zip(values, methods["costom"], strict=True)]
            results |= _mean(f"{method}/{measure}", values, groups) | {
                f"{method}/{measure}_missing": values.count(None)
            }
            results |= _mean(f"{method}/{measure}_minus_costom", gaps, groups) if method != "costom" else {}
    offers = {method: [each["offer_fits"] for each in own] for method, own in records.items()}
    offers |= {control: [each[f"{control}_offer_fits"] for each in first] for control in ("real", "parrot")}
    for method, fits in offers.items():
        results[f"{method}/offers"] = len(made := [n for n, each in enumerate(fits) if each is not None])
        if made:
            share = measure_accuracy([fits[n] for n in made], [groups[n] for n in made])
            results |= {
                f"{method}/offer_fit": share.value,
                f"{method}/offer_fit_low": share.low,
                f"{method}/offer_fit_high": share.high,
            }

    def table(title: str, columns: dict[str, str], note: str) -> Table:
        rows = [[method, *(_cell(results, f"{method}/{key}") for key in columns)] for method in offers]
        return Table(title, ["method", *columns.values()], [row for row in rows if any(row[1:])], note)

    note = (
        f"With 95% intervals over conversations. BDI: {stages['costom']['bdi/n']:,} questions answered by likelihood, "
        f"where the majority scores {stages['costom'].get('bdi/control/majority', float('nan')):.3f}. Likelihood: nats "
        "a token of the real next utterance. Offer fit: among utterances that share something out, by a rule on their "
        "words, each item goes to someone who ranks it no lower. Real is the data's own utterance. The parrot only "
        "claims the speaker's first item, so a high fit alone shows no reading of the partner."
    )
    columns = {"bdi/accuracy": "BDI", "log_likelihood": "likelihood", "log_likelihood_minus_costom": "less CoSToM's"}
    sections = [summary := table("Without a judge", columns | {"offer_fit": "offer fit", "offers": "offers"}, note)]
    for measure in ratings:
        columns = {
            measure: "score",
            f"{measure}_minus_costom": "less CoSToM's",
            f"{measure}_missing": "without a score",
        }
        sections.append(table(measure, columns, "From 0 to 1, blind to the method. Differences are paired by context."))
    samples = [
        [
            shorten(each["dialogue"]),
            "\n".join([f"real: {each['utterance']}", *(f"{m}: {own[n]['prediction']}" for m, own in records.items())]),
        ]
        for n, each in enumerate(first[:SHOWN_CONTEXTS])
    ]
    return Findings(summary, [*sections, Table("The first contexts", ["dialogue", "next"], samples)], results=results)


def _mean(key: str, values: list[float | None], groups: list[str]) -> dict[str, float]:
    kept = [(value, group) for value, group in zip(values, groups, strict=True) if value is not None]
    return mean_with_interval(key, [value for value, _ in kept], [group for _, group in kept])


def _cell(results: dict[str, float], key: str) -> str:
    return str(results[key]) if key.endswith(("offers", "_missing")) and key in results else with_interval(results, key)
