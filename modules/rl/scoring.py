"""The metrics of a policy's replies, beside those of the policy that it started from."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from statistics import fmean, stdev

from datamodules.ppo import Prompt
from modules.evaluation.means import SCORE_DIFFERENCE, mean_with_interval
from modules.rl.episodes import Episode


@dataclass
class HeldOut:
    """The policy's and the reference's reply to each prompt, drawn with the same random numbers."""

    prompts: list[Prompt]
    episodes: list[Episode]
    starts: list[Episode]

    @classmethod
    def join(cls, parts: Sequence["HeldOut"]) -> "HeldOut":
        return cls(*([item for part in parts for item in getattr(part, attribute.name)] for attribute in fields(cls)))


def describe_episodes(episodes: Sequence[Episode]) -> dict[str, float]:
    """Return the episodes' mean reward, length and so on. KL is in nats a reply, and entropy in nats a token."""
    metrics = _describe_replies(episodes)
    if len(episodes[0].log_probs) and len(episodes[0].reference_log_probs):
        metrics["kl"] = fmean(episode.kl for episode in episodes)
    return metrics


def score_held_out(held_out: HeldOut) -> dict[str, float]:
    """Return the policy's metrics beside the reference's, with the paired gain.

    Length and variety are there because a policy often gains reward by giving them up.
    """
    metrics = {"n": len(held_out.episodes)} | describe_episodes(held_out.episodes)
    metrics |= {f"{name}_start": value for name, value in _describe_replies(held_out.starts).items()}
    groups = [prompt.example.opening for prompt in held_out.prompts]
    starts = _rewards_by_key(held_out.starts)
    for key, rewards in _rewards_by_key(held_out.episodes).items():
        gains = [reward - start for reward, start in zip(rewards, starts[key], strict=True)]
        pass_or_fail = {*rewards, *starts[key]} <= {0, 1}
        metrics |= mean_with_interval(f"{key}_gain", gains, groups, SCORE_DIFFERENCE if pass_or_fail else None)
    metrics |= mean_with_interval("kl", [episode.kl for episode in held_out.episodes], groups)
    if len(groups) > 1:
        metrics["reward_start_std"] = stdev(start.reward for start in held_out.starts)
    return metrics


def _rewards_by_key(episodes: Sequence[Episode]) -> dict[str, list[float]]:
    """Return the episodes' rewards under `reward`, and any of its parts or watched ones under `rewards/<name>`."""
    by_name = {f"rewards/{name}": [episode.rewards[name] for episode in episodes] for name in episodes[0].rewards}
    return {"reward": [episode.reward for episode in episodes]} | by_name


def _describe_replies(episodes: Sequence[Episode]) -> dict[str, float]:
    tokens = sum(len(episode.ids) for episode in episodes)
    return {
        **{key: fmean(rewards) for key, rewards in _rewards_by_key(episodes).items()},
        "entropy": sum(episode.entropy for episode in episodes) / tokens,
        "length": tokens / len(episodes),
        "distinct": len({episode.text for episode in episodes}) / len(episodes),
        "unfinished": fmean(not episode.finished for episode in episodes),
        "unanswered": fmean(not episode.answered for episode in episodes),
    }
