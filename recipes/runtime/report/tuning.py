"""What fine-tuning read, its losses and its replies, as text and tables."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from statistics import fmean
from typing import Any

from datamodules.holdout import HELD_OUT
from datamodules.sft import SFTDataModule
from datamodules.text import Example
from datamodules.text.census import Census
from datamodules.text.datamodule import TextDataModule
from modules.backbone.replies import Reply
from recipes.runtime.report.sections import SHOWN_REPLIES, Findings, Table, shorten

LOSSES_FILE = "losses.jsonl"
_LOSSES = {"val/loss_start": "validation, before training", "val/loss": "validation", "test/loss": "test"}


def describe_data(data: SFTDataModule) -> str:
    """Show an example with its trained tokens, and count each split's rows and tokens."""
    lines = ["An example, with its trained tokens between ⟦ and ⟧:", _example(data)]
    for split, census in data.census.items():
        lines.append(
            f"{split}: {census.rows:,} rows, {census.tokens:,} tokens, {census.trained_tokens:,} of them trained. "
            f"Over {data.max_length:,} tokens: {census.truncated:,} truncated, {census.dropped:,} dropped."
        )
        if census.empty_replies:
            lines.append(f"  Rows with an empty reply, which teach the model to say nothing: {census.empty_replies:,}.")
        lines += describe_control_names(data, census)
    return "\n".join(lines)


def describe_control_names(data: TextDataModule, census: Census) -> list[str]:
    """Return a line on the rows that hold a control token's name, if there are any."""
    lines = []
    if census.control_names and not data.encoder.keep_control_tokens:
        lines.append(
            f"  Rows that name a control token: {census.control_names:,}. The names stay plain text. "
            "If they are markup, pass --data.keep_control_tokens true."
        )
    return lines


def report_tuning(data: SFTDataModule, metrics: dict[str, float], replies: Sequence[Reply]) -> Findings:
    """Return the tables of a fine-tune's losses, its data and some replies."""
    rows = []
    for key, name in _LOSSES.items():
        split = key.partition("/")[0]
        if key in metrics and f"{split}/tokens" in metrics:
            counts = [f"{metrics[f'{split}/{count}']:,.0f}" for count in ("examples", "tokens")]
            rows.append([name, *counts, f"{metrics[key]:.4f}", f"{math.exp(min(metrics[key], 700)):.4g}"])
    if not rows and "train/loss" in metrics:
        rows.append(["training, last step", "", "", f"{metrics['train/loss']:.4f}", ""])
    title = f"Loss per trained token{' on synthetic data' if data.synthetic else ''}"
    summary = Table(title, ["", "rows", "tokens", "loss", "perplexity"], rows)

    censuses = {split: asdict(census) for split, census in data.census.items()}
    columns = ["split", *(name.replace("_", " ") for name in next(iter(censuses.values())))]
    counted = [[split, *(f"{count:,}" for count in census.values())] for split, census in censuses.items()]
    note = f"The policy for rows over {data.max_length:,} tokens is {data.too_long}."
    sections = [
        summary,
        Table("Data", columns, counted, note),
        Table("An example", ["trained tokens are between ⟦ and ⟧"], [[_example(data)]]),
    ]
    examples = (data.to_predict or [])[: len(replies)]
    if replies:
        sections.append(_reply_table("Greedy replies to the first held-out prompts", examples, replies))
    return Findings(summary, sections, _records(examples, replies), data.row_counts())


def list_losses(data: SFTDataModule, totals: dict[str, list[float]]) -> Iterator[dict[str, Any]]:
    """Yield each held-out row's loss per token, for `LOSSES_FILE`. `totals` has the scored rows' sums, by split."""
    for split in HELD_OUT:
        if split in totals:
            for row, total in zip(data.identify_rows(split), totals[split], strict=False):
                yield {"split": split, **row, "loss": total / row["tokens"]}


def report_replies(examples: Sequence[Example], replies: Sequence[Reply]) -> Findings:
    """Return the table of replies to prompts."""
    examples = examples[: len(replies)]
    shown = replies[:SHOWN_REPLIES]
    title = "Replies" if len(shown) == len(replies) else f"The first {len(shown)} of {len(replies)} replies"
    table = _reply_table(title, examples, shown)
    summary = Table(title, table.columns[:2], [row[:2] for row in table.rows])
    results = {"predict/n": len(replies), "predict/unfinished": fmean(not reply.finished for reply in replies)}
    return Findings(summary, [table], _records(examples, replies), dict(results))


def _example(data: SFTDataModule) -> str:
    return shorten(data.encoder.show(next(iter(data.encoded.values()))[0]))


def _reply_table(title: str, examples: Sequence[Example], replies: Sequence[Reply]) -> Table:
    rows = [
        [shorten(example.prompt), reply.text + ("" if reply.finished else " […]"), shorten(example.completion or "")]
        for example, reply in zip(examples, replies, strict=False)
    ]
    note = "[…] marks a reply cut at --data.max_new_tokens. All are in predictions.jsonl."
    return Table(title, ["prompt", "reply", "the data's reply"], rows, note)


def _records(examples: Sequence[Example], replies: Sequence[Reply]) -> list[dict[str, Any]]:
    return [
        {
            "prompt": example.prompt,
            "completion": example.completion,
            "prediction": reply.text,
            "finished": reply.finished,
        }
        for example, reply in zip(examples, replies, strict=True)
    ]
