"""PPO's arithmetic: from rewards to advantages, and from those to a loss."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from scipy.signal import lfilter
from torch import Tensor

from datamodules.errors import InputError, require_at_least, setting
from datamodules.text.batches import TextBatch
from modules.loss import Loss
from modules.rl.clipping import clipped_loss
from modules.rl.episodes import Episode


@dataclass
class EpisodeBatch:
    """Packed episodes, with what PPO's loss needs for each reply token. Each tensor is [tokens], in target order."""

    text: TextBatch
    log_probs: Tensor
    values: Tensor
    advantages: Tensor
    returns: Tensor


@dataclass(frozen=True)
class Scale:
    """A score is (reward - mean) / spread."""

    mean: float = 0.0
    spread: float = 1.0


@dataclass(frozen=True)
class Objective:
    """PPO's shaped rewards, advantages and clipped losses, with their settings. `PPO` describes the fields."""

    kl_coef: float
    missing_eos_penalty: float
    normalise_reward: bool
    gamma: float
    lam: float
    clip: float
    value_clip: float
    value_coef: float

    def __post_init__(self) -> None:
        require_at_least(0, "model", **vars(self))
        if max(self.gamma, self.lam) > 1:
            raise InputError(f"{setting('model.gamma')} and {setting('model.lam')} lie from 0 to 1.")

    def fit_scale(self, episodes: Sequence[Episode]) -> Scale:
        """Return the mean and the spread that normalise rewards. Rewards that are all alike are only shifted."""
        rewards = torch.tensor([episode.reward for episode in episodes], dtype=torch.float64)
        spread = rewards.std().item() if rewards.min() < rewards.max() else 1.0
        return Scale(rewards.mean().item(), spread) if self.normalise_reward else Scale()

    def token_rewards(self, episode: Episode, scale: Scale) -> Tensor:
        """Return each token's reward, [tokens]: the KL penalty on every one, and the score on the last."""
        rewards = -self.kl_coef * (episode.log_probs - episode.reference_log_probs)
        penalty = 0 if episode.is_whole else self.missing_eos_penalty
        rewards[-1] += (episode.reward - scale.mean) / scale.spread - penalty
        return rewards

    def estimate(self, episodes: Sequence[Episode], scale: Scale) -> tuple[list[Tensor], list[Tensor]]:
        """Return each episode's advantages, whitened over all their tokens, and its returns, which are not.

        GAE: A[t] = d[t] + gamma lam A[t + 1], where d[t] = r[t] + gamma V[t + 1] - V[t], and V is 0 after the end.
        """
        advantages = []
        for episode in episodes:
            following = torch.cat([episode.values[1:], episode.values.new_zeros(1)])
            td_residuals = self.token_rewards(episode, scale) + self.gamma * following - episode.values
            summed = lfilter([1], [1, -self.gamma * self.lam], td_residuals.flip(0))
            advantages.append(torch.tensor(summed).flip(0).to(td_residuals))
        variance, mean = torch.var_mean(torch.cat(advantages), correction=0)
        whitened = [(advantage - mean) * (variance + 1e-8).rsqrt() for advantage in advantages]
        return whitened, [advantage + rollout.values for advantage, rollout in zip(advantages, episodes, strict=True)]

    def loss(self, log_probs: Tensor, values: Tensor, batch: EpisodeBatch) -> Loss:
        """Return the clipped loss.

        Per token, with ratio q, it is max(-A q, -A clip(q)) + value_coef max((V - R)², (clip(V) - R)²) / 2.
        """
        shift = log_probs - batch.log_probs
        ratio = shift.exp()
        policy, is_clipped = clipped_loss(ratio, batch.advantages, self.clip)
        near = values.clamp(batch.values - self.value_clip, batch.values + self.value_clip)
        value = torch.maximum((values - batch.returns) ** 2, (near - batch.returns) ** 2) / 2
        metrics = {"policy_loss": policy, "value_loss": value, "ratio": ratio, "clip_fraction": is_clipped}
        metrics["update_kl"] = ratio - 1 - shift
        sums = {name: per_token.detach().sum().to(policy) for name, per_token in metrics.items()}
        return Loss((policy + self.value_coef * value).sum(), len(policy), sums)
