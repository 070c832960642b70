"""A benchmark's scores and answers."""

from collections.abc import Sequence
from typing import Any

from datamodules.values.benchmarks import Item
from modules.evaluation.choices import Choice, score_choices
from recipes.runtime.report.sections import SHOWN_REPLIES, Findings, Table, shorten, with_interval

_COLUMNS = {
    "accuracy": "accuracy",
    "standard_error": "s.e.",
    "chance": "chance",
    "control/majority": "majority",
    "unparsed": "unparsed",
    "commonest_choice": "one letter",
}


def report_choices(title: str, items: Sequence[Item], choices: Sequence[Choice], truncated: int) -> Findings:
    items = items[: len(choices)]
    results = score_choices(items, choices) | {"test/truncated": truncated}
    rows = [
        [part[5:] or "all", f"{results[f'{part}/n']:,}", *(with_interval(results, f"{part}/{key}") for key in _COLUMNS)]
        for part in (key.removesuffix("/n") for key in results if key.endswith("/n"))
    ]
    note = (
        "With 95% intervals. Majority: always the letter that is most often right, among items with as many options. "
        "An unparsed reply is wrong. One letter: the share of the model's commonest choice."
    )
    title += f". {truncated:,} prompts lost their start to --data.max_length" if truncated else ""
    summary = Table(title, ["", "n", *_COLUMNS.values()], rows, note)
    records: list[dict[str, Any]] = [
        {"place": item.place, "question": item.text, "answer": item.letters[item.answer]}
        | {"prediction": "" if choice.option is None else item.letters[choice.option], "reply": choice.reply}
        | {"log_probs": choice.log_probs}
        for item, choice in zip(items, choices, strict=True)
    ]
    columns = ["question", "answer", "prediction", *(["reply"] if any(each.reply for each in choices) else [])]
    samples = [[shorten(each[key]) for key in columns] for each in records[:: max(1, len(records) // SHOWN_REPLIES)]]
    return Findings(
        summary, [summary, Table("Some items", columns, samples, "All are in predictions.jsonl.")], records, results
    )
