"""The six methods, side by side."""

from collections.abc import Iterable
from typing import Any

from recipes.runtime.report.sections import Findings, Table, shorten, with_interval

SHOWN_CONTEXTS = 4
_NEXT_TURN = {
    "next_turn/accuracy": "preferred",
    "next_turn/news_pairs/shift": "shift: news",
    "next_turn/offer_pairs/shift": "shift: offer",
}


def report_methods(results: dict[str, float], records: dict[str, list[Any]], measures: Iterable[str]) -> Findings:
    """Return the tables that set CoSToM beside its baselines, and some of their utterances."""
    first = records["costom"]
    speakers = [*records, "real", "parrot"]

    def table(title: str, columns: dict[str, str], note: str) -> Table:
        rows = [[method, *(_cell(results, f"{method}/{key}") for key in columns)] for method in speakers]
        return Table(title, ["method", *columns.values()], [row for row in rows if any(row[1:])], note)

    note = (
        f"With 95% intervals over conversations. BDI: {results['costom/bdi/n']:,} questions answered by likelihood, "
        f"where the majority scores {results.get('costom/bdi/control/majority', float('nan')):.3f}. Likelihood: nats "
        "a token of the real next utterance. Offer fit: among utterances that share something out, by a rule on their "
        "words, each item goes to someone who ranks it no lower. Real is the data's own utterance. The parrot only "
        "claims the speaker's first item, so a high fit alone shows no reading of the partner."
    )
    columns = {"bdi/accuracy": "BDI", "log_likelihood": "likelihood", "log_likelihood_minus_costom": "less CoSToM's"}
    sections = [summary := table("Without a judge", columns | {"offer_fit": "offer fit", "offers": "offers"}, note)]
    further_summaries = []
    if "costom/next_turn/accuracy" in results:
        further_summaries.append(table("The turn that fits the partner", _NEXT_TURN, _describe_next_turn(results)))
    sections += further_summaries
    for measure in measures:
        columns = {
            measure: "score",
            f"{measure}_minus_costom": "less CoSToM's",
            f"{measure}_missing": "without a score",
        }
        sections.append(table(measure, columns, "From 0 to 1, blind to the method. Differences are paired by context."))
    samples = [
        [
            shorten(context["dialogue"]),
            "\n".join(
                [
                    f"real: {context['utterance']}",
                    *(f"{writer}: {written[index]['prediction']}" for writer, written in records.items()),
                ]
            ),
        ]
        for index, context in enumerate(first[:SHOWN_CONTEXTS])
    ]
    sections.append(Table("The first contexts", ["dialogue", "next"], samples))
    return Findings(summary, sections, results=results, further_summaries=further_summaries)


def _describe_next_turn(results: dict[str, float]) -> str:
    return (
        f"{results['costom/next_turn/n']:,} choices between the turn that fits the partner and the one that fits their "
        "twin. Preferred: the fitting turn is the likelier. Shift: the odds between the two move the right way from "
        "one twin to the other, for telling of a missed change (news) and for offering what the partner wants. Whoever "
        "ignores the partner scores 0.5 on each."
    )


def _cell(results: dict[str, float], key: str) -> str:
    return str(results[key]) if key.endswith(("offers", "_missing")) and key in results else with_interval(results, key)
