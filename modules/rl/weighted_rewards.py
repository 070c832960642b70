"""Several rewards as one: a weighted sum, beside others that are only watched."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from datamodules.errors import InputError, setting
from datamodules.ppo import Prompt
from datamodules.records import as_key
from modules.rl.model_rewards import Sees
from modules.rl.opening import is_function, name_reward, open_reward
from modules.rl.reward import Reward

Named = str | Callable[..., Sequence[float]]  # a reward as the user names it


@dataclass
class WeightedRewards:
    """Rewards by the names that their metrics have, and the weights of those that are trained on."""

    rewards: dict[str, Reward]
    weights: dict[str, float]

    @classmethod
    def open(
        cls,
        trained: Sequence[Named],
        weights: Sequence[float] | None,
        watched: Sequence[Named],
        label: str | None,
        sees: Sees | None,
        trust_remote_code: bool,
    ) -> "WeightedRewards":
        """Open the rewards, without loading any weights. `label` and `sees` go to the first that is no function."""
        weights = [1.0] * len(trained) if weights is None else weights
        if not trained:
            raise InputError(f"Give {setting('model.reward')} at least one reward.")
        if len(weights) != len(trained) or not all(map(math.isfinite, weights)) or not any(weights):
            wanted = f"a number for each of the {len(trained)} in {setting('model.reward')}, and not all 0"
            raise InputError(f"{setting('model.reward_weights')} takes {wanted}, but has {list(weights)}.")
        given = [*trained, *watched]
        first_model = next((place for place, reward in enumerate(given) if not is_function(reward)), 0)
        rewards: dict[str, Reward] = {}
        for place, reward in enumerate(given):
            name = _short_name(reward)
            if name in rewards:
                name = f"{name}_{place + 1}"
            options = (label, sees) if place == first_model else (None, None)
            flag = "model.reward" if place < len(trained) else "model.watch"
            rewards[name] = open_reward(reward, *options, trust_remote_code, flag)
        return cls(rewards, dict(zip(rewards, weights, strict=False)))

    def load(self, device: torch.device, dtype: torch.dtype) -> None:
        for reward in self.rewards.values():
            reward.load(device, dtype)

    def __call__(
        self, prompts: Sequence[Prompt], answers: Sequence[str], reply_ids: Sequence[list[int]]
    ) -> tuple[list[float], list[dict[str, float]]]:
        """Return each answer's weighted sum, and if there are several rewards, what each one gives it."""
        scores = [reward(prompts, answers, reply_ids) for reward in self.rewards.values()]
        by_name = [dict(zip(self.rewards, row, strict=True)) for row in zip(*scores, strict=True)]
        totals = [sum(weight * row[name] for name, weight in self.weights.items()) for row in by_name]
        return totals, by_name if len(self.rewards) > 1 else [{} for _ in answers]


def as_list(rewards: list[Named] | Named | None) -> list[Named]:
    """Return one reward, several or none as a list."""
    if rewards is None:
        return []
    return rewards if isinstance(rewards, list) else [rewards]


def _short_name(reward: Named) -> str:
    """Return a function's own name, or a model's folder. An export is named after its run."""
    name = name_reward(reward)
    if is_function(reward):
        return as_key(name.rpartition(":")[2].rpartition(".")[2])
    path = Path(name)
    return as_key(path.parent.name if path.name == "export" else path.name)
