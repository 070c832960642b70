"""The rewards that a reward model gives, as a table."""

from collections.abc import Sequence
from typing import Any

import torch

from datamodules.text import Example
from recipes.runtime.report.sections import SHOWN_REPLIES, Findings, Table, shorten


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
