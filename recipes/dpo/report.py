"""What DPO changed: which reply is preferred, how likely each side is, and what the model itself replies."""

from dataclasses import replace

from datamodules.dpo import DPODataModule
from datamodules.text.pairs import SIDES
from modules.dpo import DPO
from modules.dpo.replies import ReplyComparison
from recipes.runtime.metrics_log import MetricsLog
from recipes.runtime.report import Findings, Plot, Table, plot_series, with_interval
from recipes.runtime.report.pairs import report_pairs
from recipes.runtime.report.sections import SHOWN_REPLIES, shorten

_ACCURACIES = {"accuracy": "implicit reward", "likelier": "likelier now", "control/untuned": "likelier, untuned"}


def plot_preferences(metrics: MetricsLog) -> list[Plot]:
    """Plot the loss, the accuracy and each side's log-probability by step."""
    log_probs = [f"train/{side}/log_prob" for side in SIDES]
    return [
        plot_series("Loss per pair", metrics.several("train/loss", "val/loss")),
        plot_series("Accuracy of the implicit reward", metrics.several("train/accuracy", "val/accuracy"), log=False),
        plot_series("Log-probability of a reply", metrics.several(*log_probs), log=False),
    ]


def report_preferences(model: DPO, scores: dict[str, dict[str, float]], data: DPODataModule) -> Findings:
    """Return a reward model's findings for the implicit reward, with the changes in likelihood and in the replies."""
    rewards = {split: model.objective.rewards(scored) for split, scored in model.scored.items()}
    findings = report_pairs(rewards, scores, data, _ACCURACIES)
    if not scores:
        return findings
    changes = _tabulate_changes(scores)
    samples = [_tabulate_replies(split, comparison) for split, comparison in model.replies.items()]
    first, *others = findings.sections
    return replace(findings, sections=[first, changes, *samples, *others], further_summaries=[changes])


def _tabulate_changes(scores: dict[str, dict[str, float]]) -> Table:
    titles = {f"{side}/log_prob": f"log-probability of {side}" for side in SIDES}
    titles |= {"replies/length": "tokens in its own reply", "replies/unfinished": "share of those cut"}
    rows = [
        [split, title, f"{metrics[f'{key}_start']:.2f}", f"{metrics[key]:.2f}", with_interval(metrics, f"{key}_change")]
        for split, metrics in scores.items()
        for key, title in titles.items()
        if key in metrics
    ]
    note = (
        "Log-probabilities are in nats a reply, and changes are paired, with 95% intervals. DPO asks only for a gap, "
        "so both sides often fall. The probability then goes to other text: read the model's own replies."
    )
    return Table("What changed", ["", "", "at the start", "now", "change"], rows, note)


def _tabulate_replies(split: str, comparison: ReplyComparison) -> Table:
    rows = [
        [shorten(prompt.prompt), *(shorten(reply.text) + ("" if reply.finished else " […]") for reply in replies)]
        for prompt, *replies in zip(comparison.prompts, comparison.starts, comparison.replies, strict=True)
    ]
    note = "[…] marks a reply cut at --data.max_new_tokens."
    return Table(f"Greedy replies to {split} prompts", ["prompt", "at the start", "now"], rows[:SHOWN_REPLIES], note)
