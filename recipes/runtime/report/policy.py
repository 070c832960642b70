"""What PPO or GRPO read, how its rounds went, and its replies beside those that it started with."""

from typing import Any

from matplotlib.axes import Axes

from datamodules.ppo import PromptDataModule
from modules.rl.episodes import Episode
from modules.rl.scoring import HeldOut
from recipes.runtime.metrics_log import MetricsLog
from recipes.runtime.report.intervals import format_interval
from recipes.runtime.report.sections import SHOWN_REPLIES, Findings, Plot, Table, shorten
from recipes.runtime.report.tuning import describe_control_names

_SERIES = {
    "reward": "reward",
    "kl": "KL, nats a reply",
    "entropy": "entropy, nats a token",
    "length": "tokens a reply",
    "unfinished": "share cut at the limit",
    "clip_fraction": "clip fraction",
}
_COLUMNS = {"reward": "reward", "length": "tokens", "entropy": "entropy", "distinct": "distinct", "unfinished": "cut"}


def describe_prompts(data: PromptDataModule) -> str:
    """Say how many prompts each split has, and how many were dropped."""
    lines = []
    for split, census in data.census.items():
        lines.append(f"{split}: {census.rows:,} prompts. Over {data.max_length:,} tokens: {census.dropped:,} dropped.")
        lines += describe_control_names(data, census)
    return "\n".join(lines)


def plot_rounds(metrics: MetricsLog, own_series: dict[str, str]) -> Plot:
    """Plot by step the reward, each of several rewards, and whichever of the other series were logged."""
    logged = [key.partition("/")[2] for key in metrics.latest() if key.startswith(("train/", "val/"))]
    titles = {key: f"reward: {key.removeprefix('rewards/')}" for key in logged if key.startswith("rewards/")}
    titles = {"reward": "reward"} | titles | _SERIES | own_series
    titles = {key: title for key, title in titles.items() if key in logged or key == "reward"}

    def draw(panels: list[Axes]) -> None:
        for axes, (key, title) in zip(panels, titles.items(), strict=True):
            for name, points in metrics.several(f"train/{key}", f"val/{key}").items():
                axes.plot(*zip(*points, strict=True), "o" if name.startswith("val") else "-", linewidth=1, markersize=4)
            axes.set_title(title, fontsize=9)
            axes.tick_params(labelsize=8)

    note = "By optimiser step. Lines are on training prompts, and dots on validation prompts."
    return Plot("Training", draw, note, panels=len(titles), height=1.9)


def report_policy(
    held_out: dict[str, HeldOut], scores: dict[str, dict[str, float]], data: PromptDataModule, weights: dict[str, float]
) -> Findings:
    """Return the table of the policy's reward beside the starting policy's, and some replies of both.

    `weights` has those of the rewards that were trained on, by name.
    """
    results = data.row_counts()
    rows = []
    records = list[dict[str, Any]]()
    for split, samples_drawn in held_out.items():
        metrics = scores[split]
        results |= {f"{split}/{key}": value for key, value in metrics.items()}
        spread = f"s.d. {metrics['reward_start_std']:.2f}" if "reward_start_std" in metrics else ""
        before, after = ([f"{metrics[key + end]:.2f}" for key in _COLUMNS] for end in ("_start", ""))
        rows.append([f"{split}, at the start", f"{metrics['n']:,}", before[0], spread, "0", *before[1:]])
        rows.append(
            [split, f"{metrics['n']:,}", after[0], _ranged(metrics, "reward_gain"), _ranged(metrics, "kl"), *after[1:]]
        )
        for prompt, episode, start in zip(
            samples_drawn.prompts, samples_drawn.episodes, samples_drawn.starts, strict=True
        ):
            record = {"split": split, "prompt": prompt.example.prompt, **_record(episode, "")}
            records.append(record | _record(start, "_start"))

    note = (
        "One sampled reply to each prompt, with the same random numbers before and after, and 95% intervals. KL is to "
        "the starting policy, in nats a reply. Distinct and cut are shares of the replies."
    )
    title = f"Reward on held-out{' synthetic' if data.synthetic else ''} prompts"
    summary = Table(title, ["", "n", "reward", "gain", "KL", *list(_COLUMNS.values())[1:]], rows, note)
    samples = [
        [shorten(record["prompt"]), _cell(record, "_start"), _cell(record, "")] for record in records[:SHOWN_REPLIES]
    ]
    note = "Each has its reward above, and […] if it was cut. All are in predictions.jsonl."
    by_reward = _tabulate_rewards(held_out, scores, weights)
    sections = [
        summary,
        *by_reward,
        Table("Data", ["counts"], [[describe_prompts(data)]]),
        Table("Replies to the first held-out prompts", ["prompt", "at the start", "now"], samples, note),
    ]
    return Findings(summary, sections, records, results, further_summaries=by_reward)


def _tabulate_rewards(
    held_out: dict[str, HeldOut], scores: dict[str, dict[str, float]], weights: dict[str, float]
) -> list[Table]:
    """Return a table of each reward on its own, if there are several."""
    rows = []
    for split, metrics in scores.items():
        for name in held_out[split].episodes[0].rewards:
            key = f"rewards/{name}"
            means = [f"{metrics[key + end]:.2f}" for end in ("_start", "")]
            weight = f"{weights[name]:g}" if name in weights else "watched"
            rows.append([split, name, weight, *means, _ranged(metrics, f"{key}_gain")])
    note = "A watched reward that falls while the trained one rises is the sign of reward hacking."
    return [Table("Each reward", ["", "reward", "weight", "at the start", "now", "gain"], rows, note)] if rows else []


def _ranged(metrics: dict[str, float], key: str) -> str:
    if f"{key}_low" not in metrics:
        return f"{metrics[key]:.2f}"
    return f"{metrics[key]:.2f}\n({format_interval(metrics[f'{key}_low'], metrics[f'{key}_high'], 2)})"


def _record(episode: Episode, end: str) -> dict[str, Any]:
    record = {f"prediction{end}": episode.text, f"reward{end}": episode.reward, f"finished{end}": episode.finished}
    return record | ({f"rewards{end}": episode.rewards} if episode.rewards else {})


def _cell(record: dict[str, Any], end: str) -> str:
    cut = "" if record[f"finished{end}"] else " […]"
    return f"{record[f'reward{end}']:+.2f}\n{shorten(record[f'prediction{end}'])}{cut}"
