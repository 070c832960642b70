"""A policy's replies in figures, beside those of the policy that it started from."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from statistics import fmean, stdev

from datamodules.ppo import Prompt
from modules.evaluation.means import SCORE_DIFFERENCE, mean_with_interval
from modules.ppo.episodes import Episode


@dataclass
class HeldOut:
    """The policy's and the reference's reply to each prompt, drawn with the same random numbers."""

    prompts: list[Prompt]
    episodes: list[Episode]
    starts: list[Episode]

    @classmethod
    def join(cls, parts: Sequence["HeldOut"]) -> "HeldOut":
        return cls(*([each for part in parts for each in getattr(part, own.name)] for own in fields(cls)))


def describe_episodes(episodes: Sequence[Episode]) -> dict[str, float]:
    """KL is in nats a reply, and entropy in nats a token."""
    return _describe_replies(episodes) | {"kl": fmean(each.kl for each in episodes)}


def score_held_out(found: HeldOut) -> dict[str, float]:
    """Length and variety are there because a policy often gains reward by giving them up."""
    figures = {"n": len(found.episodes)} | describe_episodes(found.episodes)
    figures |= {f"{name}_start": value for name, value in _describe_replies(found.starts).items()}
    gains = [own.reward - start.reward for own, start in zip(found.episodes, found.starts, strict=True)]
    groups = [each.example.opening for each in found.prompts]
    pass_or_fail = all(each.reward in (0, 1) for each in (*found.episodes, *found.starts))
    figures |= mean_with_interval("reward_gain", gains, groups, SCORE_DIFFERENCE if pass_or_fail else None)
    figures |= mean_with_interval("kl", [each.kl for each in found.episodes], groups)
    if len(gains) > 1:
        figures["reward_start_std"] = stdev(each.reward for each in found.starts)
    return figures


def _describe_replies(episodes: Sequence[Episode]) -> dict[str, float]:
    tokens = sum(len(each.ids) for each in episodes)
    return {
        "reward": fmean(each.reward for each in episodes),
        "entropy": sum(each.entropy for each in episodes) / tokens,
        "length": tokens / len(episodes),
        "distinct": len({each.text for each in episodes}) / len(episodes),
        "unfinished": fmean(not each.finished for each in episodes),
        "unanswered": fmean(not each.answered for each in episodes),
    }
