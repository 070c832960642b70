"""What a round of sampling leaves for PPO to train on."""

from collections.abc import Sequence

import torch

from datamodules.batching import Packer
from datamodules.ppo import Prompt
from modules.ppo.objective import EpisodeBatch, Objective, Scale
from modules.rl.episodes import Episode, Experience, pack_replies
from modules.rl.scoring import describe_episodes


class Estimates(Experience):
    """A round's episodes, with each one's advantages and returns."""

    def __init__(self, name: str, episodes: list[Episode], objective: Objective, scale: Scale) -> None:
        self.name = name
        self.episodes = episodes
        self.advantages, self.returns = objective.estimate(episodes, scale)
        returns = torch.cat(self.returns)
        values = torch.cat([episode.values for episode in episodes])
        unexplained = (returns - values).var(correction=0) / returns.var(correction=0).clamp(min=1e-12)
        self.metrics = describe_episodes(episodes) | {"explained_variance": 1 - unexplained.item()}

    def batch(self, packer: Packer, prompts: Sequence[Prompt], places: Sequence[int]) -> EpisodeBatch:
        episodes = [self.episodes[place] for place in places]
        return EpisodeBatch(
            pack_replies(packer, [prompts[place] for place in places], [episode.ids for episode in episodes]),
            torch.cat([episode.log_probs for episode in episodes]),
            torch.cat([episode.values for episode in episodes]),
            torch.cat([self.advantages[place] for place in places]),
            torch.cat([self.returns[place] for place in places]),
        )

    def count_tokens(self, places: Sequence[int]) -> int:
        return sum(len(self.episodes[place].ids) for place in places)
