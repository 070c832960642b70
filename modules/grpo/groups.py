"""A round's replies in groups by prompt, with each one's advantage over the rest of its group."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from datamodules.batching import Packer
from datamodules.ppo import Prompt
from datamodules.text.batches import TextBatch
from modules.rl.episodes import Episode, Experience, pack_replies
from modules.rl.scoring import describe_episodes

Baseline = Literal["group", "rloo"]
SPREAD_FLOOR = 1e-4  # added to a group's standard deviation, as in TRL


@dataclass
class GroupBatch:
    """Packed replies, with what GRPO's loss needs. Each tensor is [tokens], or empty if it was not computed."""

    text: TextBatch
    advantages: Tensor
    log_probs: Tensor  # of the policy that sampled them
    reference_log_probs: Tensor
    tokens: int  # in all replies of these groups, packed or not


def group_advantages(scores: Tensor, baseline: Baseline) -> Tensor:
    """Return the advantages for the scores, both [groups, replies]. A group whose scores are equal has exactly 0."""
    size = scores.shape[1]
    relative = scores - scores[:, :1]  # the mean of equal numbers may round to another
    centred = relative - relative.mean(1, keepdim=True)
    if baseline == "rloo":  # a score less the mean of the others
        return centred * size / (size - 1)
    return centred / (relative.std(1, keepdim=True) + SPREAD_FLOOR)


class Groups(Experience):
    """A round's episodes, of which each `size` in a row answer one prompt, with their advantages."""

    def __init__(self, name: str, episodes: list[Episode], scores: list[float], size: int, baseline: Baseline) -> None:
        self.name = name
        self.episodes = episodes
        self.size = size
        advantages = group_advantages(torch.tensor(scores, dtype=torch.float64).view(-1, size), baseline)
        self.advantages = advantages.flatten().float()
        is_tied = ~advantages.any(1)
        self.metrics = describe_episodes(episodes) | {"tied_groups": is_tied.double().mean().item()}

    def batch(self, packer: Packer, prompts: Sequence[Prompt], places: Sequence[int]) -> GroupBatch:
        """Pack the groups at these places. Without a KL term, a reply of no advantage adds nothing, and is left out."""
        members = self._members(places)
        has_kl_term = bool(len(self.episodes[0].reference_log_probs))
        useful = [member for member in members if has_kl_term or self.advantages[member]]
        packed = useful or members[:1]  # under ZeRO no rank may sit a step out
        episodes = [self.episodes[member] for member in packed]
        asked = [prompts[member // self.size] for member in packed]
        text = pack_replies(packer, asked, [episode.ids for episode in episodes])
        return GroupBatch(
            text,
            self.advantages[packed][text.targets.owners],
            torch.cat([episode.log_probs for episode in episodes]),
            torch.cat([episode.reference_log_probs for episode in episodes]),
            self.count_tokens(places),
        )

    def count_tokens(self, places: Sequence[int]) -> int:
        return sum(len(self.episodes[member].ids) for member in self._members(places))

    def _members(self, places: Sequence[int]) -> list[int]:
        """Return the indices of the episodes that answer the prompts at these places."""
        return [place * self.size + reply for place in places for reply in range(self.size)]
