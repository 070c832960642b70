"""What was read of preference pairs, and how well rewards rank them, as text and tables."""

from typing import Any

from torch import Tensor

from datamodules.reward.pairs import PairDataModule
from datamodules.text.pairs import SIDES
from recipes.runtime.report.sections import SHOWN_REPLIES, Findings, Table, shorten, with_interval
from recipes.runtime.report.tuning import describe_control_names

_CONTROLS = {"control/longer": "longer wins", "control/shorter": "shorter wins", "control/words": "word counts"}


def describe_pairs(data: PairDataModule) -> str:
    """Say how many pairs each split has, and how many were left out."""
    lines = []
    for split, census in data.census.items():
        lines.append(
            f"{split}: {census.rows:,} pairs. Left out: {data.equal_sides[split]:,} with equal sides, "
            f"{census.dropped:,} over {data.max_length:,} tokens."
        )
        lines += describe_control_names(data, census)
    return "\n".join(lines)


def report_pairs(
    scored: dict[str, Tensor], scores: dict[str, dict[str, float]], data: PairDataModule, columns: dict[str, str]
) -> Findings:
    """Return the table of the rewards' accuracy beside its controls, and the pairs that are hardest for them.

    Args:
        scored: By split, the rewards of chosen and rejected, [pairs, 2].
        scores: By split, the metrics.
        data: The pairs.
        columns: The titles of the accuracies that go before the controls, by key.
    """
    rules = columns | _CONTROLS
    results: dict[str, float] = {}
    records: list[dict[str, Any]] = []
    for split in data.census:
        results |= data.row_counts(split)
        if (rewards := scored.get(split)) is None:
            continue
        pairs = data.pairs[split][: len(rewards)]
        results |= {f"{split}/{key}": value for key, value in scores[split].items()}
        for pair, pair_rewards in zip(pairs, rewards.tolist(), strict=True):
            sides = zip(
                ("chosen", "rejected", "reward_chosen", "reward_rejected"), (*pair.replies, *pair_rewards), strict=True
            )
            records.append({"split": split, "prompt": pair.chosen.prompt, **dict(sides)})

    rows = [
        [split, f"{results[f'{split}/n']:,}", *(with_interval(results, f"{split}/{key}") for key in rules)]
        for split in scored
    ]
    note = (
        "The share of pairs in which the chosen reply wins, with 95% intervals. A tie counts half, and chance is 0.5. "
        "Length is in characters. The word counts' weights are fitted on the training pairs."
    )
    title = f"Accuracy{' on synthetic pairs' if data.synthetic else ''}"
    summary = Table(title, ["", "pairs", *rules.values()], rows, note)
    hardest = sorted(records, key=lambda record: record["reward_chosen"] - record["reward_rejected"])[:SHOWN_REPLIES]
    samples = [
        [shorten(record["prompt"]), *(f"{record[f'reward_{side}']:+.2f}\n{shorten(record[side])}" for side in SIDES)]
        for record in hardest
    ]
    sections = [
        summary,
        Table("Data", ["counts"], [[describe_pairs(data)]]),
        Table("The held-out pairs with the lowest margins", ["prompt", *SIDES], samples, "Each has its reward above."),
    ]
    return Findings(summary, sections, records, results)
