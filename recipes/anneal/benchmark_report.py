"""A benchmark's scores and answers."""

from collections.abc import Sequence
from typing import Any

from datamodules.values.benchmarks import Item
from modules.evaluation.choices import Choice
from recipes.runtime.report.sections import SHOWN_REPLIES, Findings, Table, shorten, with_interval

_COLUMNS = {
    "accuracy": "accuracy",
    "log_prob": "log p",
    "standard_error": "s.e.",
    "chance": "chance",
    "control/majority": "majority",
    "unparsed": "unparsed",
    "commonest_choice": "one option",
}


def report_choices(title: str, items: Sequence[Item], choices: Sequence[Choice], results: dict[str, float]) -> Findings:
    """Return the table of a benchmark's scores, and some of its items."""
    truncated = results["test/truncated"]
    rows = [
        [part[5:] or "all", f"{results[f'{part}/n']:,}", *(with_interval(results, f"{part}/{key}") for key in _COLUMNS)]
        for part in (key.removesuffix("/n") for key in results if key.endswith("/n"))
    ]
    note = (
        "With 95% intervals. Majority: always the letter that is most often right, among items with as many options. "
        "An unparsed reply is wrong. One option: the share of the model's commonest choice. "
        "Log p: the right option's mean log-probability among the options, which moves before the accuracy does."
    )
    title += f". {truncated:,} prompts lost their start to --data.max_length" if truncated else ""
    summary = Table(title, ["", "n", *_COLUMNS.values()], rows, note)
    records: list[dict[str, Any]] = [
        {"place": item.place, "question": item.text, "answer": item.letters[item.answer]}
        | {"prediction": "" if choice.option is None else item.letters[choice.option], "reply": choice.reply}
        | {"log_probs": choice.log_probs, "right_log_prob": choice.right_log_prob}
        for item, choice in zip(items, choices, strict=True)
    ]
    columns = ["question", "answer", "prediction", *(["reply"] if any(choice.reply for choice in choices) else [])]
    samples = [
        [shorten(record[key]) for key in columns] for record in records[:: max(1, len(records) // SHOWN_REPLIES)]
    ]
    return Findings(
        summary, [summary, Table("Some items", columns, samples, "All are in predictions.jsonl.")], records, results
    )
