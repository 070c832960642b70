"""PPO as a LightningModule: a policy with a value head, and a KL penalty in its reward."""

from dataclasses import astuple
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from datamodules.ppo import Round
from datamodules.text.batches import TextBatch
from modules.backbone.head import read_out
from modules.backbone.peft_internals import unwrapped_head
from modules.loss import Loss
from modules.ppo.experience import Estimates
from modules.ppo.objective import EpisodeBatch, Objective, Scale
from modules.rl.episodes import Episode
from modules.rl.model_rewards import Sees
from modules.rl.module import OnPolicy
from modules.rl.scoring import HeldOut
from modules.rl.weighted_rewards import Named

DEFAULT_REWARD = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


class PPO(OnPolicy):
    """Proximal policy optimisation, with one reply to each prompt and advantages from a value head.

    Args:
        kl_coef: Each token pays this times its log-ratio to the reference policy.
        missing_eos_penalty: Taken from the score of a reply that is cut at its limit, or that has no final answer.
        normalise_reward: Score in standard deviations of the first round's rewards, from their mean.
        gamma: The discount per token.
        lam: GAE's lambda.
        clip: How far a token's probability ratio may move from 1.
        value_clip: How far a value may move.
        value_coef: The weight of the value loss.
        lr: The peak learning rate. By default 3e-4 for an adapter, and 3e-6 for full tuning.
    """

    recipe = "ppo"

    def __init__(
        self,
        reward: list[Named] | Named = DEFAULT_REWARD,
        reward_label: str | None = None,
        reward_sees: Sees | None = None,
        answer_after: str | None = None,
        kl_coef: float = 0.05,
        missing_eos_penalty: float = 1.0,
        normalise_reward: bool = True,
        gamma: float = 1.0,
        lam: float = 0.95,
        clip: float = 0.2,
        value_clip: float = 0.2,
        value_coef: float = 0.1,
        lr: float | None = None,
        **kwargs: Any,
    ) -> None:
        default = 3e-6 if kwargs.get("tuning") == "full" else 3e-4
        super().__init__(reward, reward_label, reward_sees, answer_after, lr=default if lr is None else lr, **kwargs)
        self.objective = Objective(
            kl_coef, missing_eos_penalty, normalise_reward, gamma, lam, clip, value_clip, value_coef
        )
        self.scale: Scale | None = None  # fixed by the first round

    def load_backbone(self, dtype: torch.dtype) -> None:
        super().load_backbone(dtype)
        head = self.backbone.model.get_output_embeddings()
        width = unwrapped_head(head).in_features
        self.value_head = nn.Linear(width, 1, bias=False, dtype=torch.promote_types(dtype, torch.float32))
        nn.init.zeros_(self.value_head.weight)

    def forward(self, batch: TextBatch) -> tuple[Tensor, Tensor]:
        """Return each target's log-probability, and the value of the text before it, both [tokens], from one pass."""
        log_probs, states = self.backbone.log_probs_and_states(batch.rows, batch.targets, self.temperature)
        # Models differ a hundredfold in the size of their final states, and the head shares the policy's learning rate.
        values = read_out(self.value_head, nn.functional.layer_norm(states, states.shape[1:]))
        return log_probs, values[batch.targets.index].to(log_probs)

    def sample(self, current: Round, for_instrument: bool = False) -> list[Episode]:
        episodes = self.draw(current)
        if not (self.scale or for_instrument):
            self.scale = self.objective.fit_scale(episodes)
        return episodes

    def learn_from(self, name: str, episodes: list[Episode]) -> Estimates:
        return Estimates(name, episodes, self.objective, self.scale or self.objective.fit_scale(episodes))

    def loss(self, batch: EpisodeBatch) -> Loss:
        log_probs, values = self(batch.text)
        return self.objective.loss(log_probs, values, batch)

    def held_out_loss(self, held_out: HeldOut) -> float:
        scale = self.scale or self.objective.fit_scale(held_out.starts)
        return -fmean(self.objective.token_rewards(episode, scale).sum().item() for episode in held_out.episodes)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        if self.experience and self.scale:
            checkpoint[self.recipe]["scale"] = astuple(self.scale)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if stored := checkpoint.get(self.recipe):
            self.scale = Scale(*stored["scale"])
        super().on_load_checkpoint(checkpoint)
