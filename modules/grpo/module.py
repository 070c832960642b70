"""GRPO as a LightningModule (Shao et al., arXiv 2402.03300): replies to one prompt are one another's baseline."""

from statistics import fmean
from typing import Any

from datamodules.errors import require_at_least
from datamodules.ppo import Round
from modules.grpo.groups import Baseline, GroupBatch, Groups
from modules.loss import Loss
from modules.rl.clipping import clipped_loss
from modules.rl.episodes import Episode
from modules.rl.module import OnPolicy
from modules.rl.rollouts import Read
from modules.rl.scoring import HeldOut
from modules.rl.weighted_rewards import Named

DEFAULT_REWARD = "modules.grpo.rewards:right_number"


class GRPO(OnPolicy):
    """Group relative policy optimisation, with the loss as a mean over all reply tokens of a step.

    Args:
        group_size: How many replies to sample for each prompt.
        baseline: `group` takes the group's mean from a reward, and divides by the group's standard deviation. `rloo`
            takes the mean of the other replies, and does not divide.
        kl_coef: The weight of each token's KL divergence from the reference.
        clip: How far a token's probability ratio may move from 1, where a round has several steps.
        missing_eos_penalty: Taken from the reward of a reply that is cut at its limit, or that has no final answer.
        lr: The peak learning rate. By default 5e-4 for an adapter, and 1e-6 for full tuning.
    """

    recipe = "grpo"

    def __init__(
        self,
        reward: list[Named] | Named = DEFAULT_REWARD,
        group_size: int = 8,
        baseline: Baseline = "group",
        kl_coef: float = 0.0,
        clip: float = 0.2,
        missing_eos_penalty: float = 0.0,
        lr: float | None = None,
        **kwargs: Any,
    ) -> None:
        default = 1e-6 if kwargs.get("tuning") == "full" else 5e-4
        super().__init__(reward, lr=default if lr is None else lr, **kwargs)
        require_at_least(2, "model", group_size=group_size)
        require_at_least(0, "model", kl_coef=kl_coef, clip=clip, missing_eos_penalty=missing_eos_penalty)
        self.group_size = group_size
        self.baseline = baseline
        self.kl_coef = kl_coef
        self.clip = clip
        self.missing_eos_penalty = missing_eos_penalty

    def sample(self, current: Round, for_instrument: bool = False) -> list[Episode]:
        # In a round of one step the policy has not moved, so the training pass gives the old log-probabilities too.
        policy_moves = for_instrument or self.data.minibatches * self.data.ppo_epochs > 1
        read = Read.POLICY if policy_moves else Read.NEITHER
        if self.kl_coef:
            read |= Read.REFERENCE
        return self.draw(current.repeated(self.group_size), read)

    def learn_from(self, name: str, episodes: list[Episode]) -> Groups:
        return Groups(name, episodes, list(map(self._score, episodes)), self.group_size, self.baseline)

    def loss(self, batch: GroupBatch) -> Loss:
        """Return PPO's clipped loss, plus `kl_coef` times q (r - log r - 1), where r is reference / policy.

        The probability ratio q makes the gradient of that estimate the KL divergence's own.
        """
        log_probs, _ = self(batch.text)
        old_log_probs = batch.log_probs if len(batch.log_probs) else log_probs.detach()
        ratios = (log_probs - old_log_probs).exp()
        losses, is_clipped = clipped_loss(ratios, batch.advantages, self.clip)
        metrics = {"clip_fraction": is_clipped.sum().to(losses)}
        if self.kl_coef:
            log_ratios = batch.reference_log_probs - log_probs
            divergences = ratios * (log_ratios.exp() - log_ratios - 1)
            losses = losses + self.kl_coef * divergences
            metrics["token_kl"] = divergences.detach().sum()
        return Loss(losses.sum(), batch.tokens, metrics)

    def held_out_loss(self, held_out: HeldOut) -> float:
        return -fmean(map(self._score, held_out.episodes))

    def _score(self, episode: Episode) -> float:
        return episode.reward - (0 if episode.is_whole else self.missing_eos_penalty)
