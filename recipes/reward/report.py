"""What a reward model read and prefers, as text and tables."""

from collections.abc import Sequence
from typing import Any

import torch

from datamodules.reward import PreferenceDataModule
from datamodules.text import Example
from datamodules.text.pairs import SIDES
from modules.reward import RewardModel
from recipes.runtime.report.sections import SHOWN_REPLIES, Findings, Table, shorten, with_interval
from recipes.runtime.report.tuning import describe_control_names

_RULES = {
    "accuracy": "reward model",
    "control/longer": "longer wins",
    "control/shorter": "shorter wins",
    "control/words": "word counts",
}


def describe_pairs(data: PreferenceDataModule) -> str:
    """Say how many pairs each split has, and how many were left out."""
    lines = []
    for split, census in data.census.items():
        lines.append(
            f"{split}: {census.rows:,} pairs. Left out: {data.equal_sides[split]:,} with equal sides, "
            f"{census.dropped:,} over {data.max_length:,} tokens."
        )
        lines += describe_control_names(data, census)
    return "\n".join(lines)


def report_pairs(model: RewardModel, scores: dict[str, dict[str, float]], data: PreferenceDataModule) -> Findings:
    """Return the table of the reward model's accuracy beside its controls, and the pairs that it finds hardest."""
    results: dict[str, float] = {}
    records: list[dict[str, Any]] = []
    for split in data.census:
        results |= data.row_counts(split)
        if (rewards := model.scored.get(split)) is None:
            continue
        pairs = data.pairs[split][: len(rewards)]
        results |= {f"{split}/{key}": value for key, value in scores[split].items()}
        for pair, pair_rewards in zip(pairs, rewards.tolist(), strict=True):
            sides = zip(
                ("chosen", "rejected", "reward_chosen", "reward_rejected"), (*pair.replies, *pair_rewards), strict=True
            )
            records.append({"split": split, "prompt": pair.chosen.prompt, **dict(sides)})

    rows = [
        [split, f"{results[f'{split}/n']:,}", *(with_interval(results, f"{split}/{key}") for key in _RULES)]
        for split in model.scored
    ]
    note = (
        "The share of pairs in which the chosen reply wins, with 95% intervals. A tie counts half, and chance is 0.5. "
        "Length is in characters. The word counts' weights are fitted on the training pairs."
    )
    title = f"Accuracy{' on synthetic pairs' if data.synthetic else ''}"
    summary = Table(title, ["", "pairs", *_RULES.values()], rows, note)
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


def report_rewards(examples: Sequence[Example], rewards: Sequence[list[float]]) -> Findings:
    """Return the table of the rewards of some texts."""
    records: list[dict[str, Any]] = [
        {"place": example.place, "prompt": example.prompt, "completion": example.completion, "reward": reward}
        for example, [reward] in zip(examples, rewards, strict=False)
    ]
    rows = [
        [shorten(record["prompt"]), shorten(record["completion"] or ""), f"{record['reward']:+.3f}"]
        for record in records[:SHOWN_REPLIES]
    ]
    title = f"Rewards of the first {len(rows)} of {len(records):,} texts"
    table = Table(title, ["prompt", "reply", "reward"], rows, "All are in predictions.jsonl.")
    results = {"predict/n": len(records), "predict/reward": torch.tensor(rewards).mean().item()}
    return Findings(table, [table], records, results)
