"""The LightningModule that samples replies, has them rewarded, and learns from them."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, astuple
from functools import cached_property
from itertools import accumulate, islice, pairwise
from statistics import fmean
from textwrap import indent
from typing import Any

import torch
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import move_data_to_device, rank_zero_warn
from torch import Tensor

from datamodules.batching import Share
from datamodules.ppo import Minibatch, Round
from modules.loss import Loss
from modules.ppo.episodes import Episode, EpisodeBatch
from modules.ppo.experience import Experience
from modules.ppo.objective import Objective, Scale
from modules.ppo.policy import Policy
from modules.ppo.rollouts import Rollouts
from modules.ppo.scoring import HeldOut, score_held_out
from modules.rl.rewards import Reward, Sees, name_reward, open_reward

DEFAULT_REWARD = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
LOGGED_SAMPLES = 4


class PPO(Policy):
    """A step is one of the optimiser, on a minibatch. The first step of a round samples all its replies.

    Args:
        reward: An export of recipes.reward, a Hugging Face sequence classifier, or a function, as file.py:name or
            module:name. In Python also the function itself.
        reward_label: The classifier's label whose log-odds are the reward. Of two, by default the second.
        reward_sees: What the classifier reads. By default the exchange if it has one output, and otherwise the reply.
        answer_after: The reward sees only what follows the last of these in a reply, such as </think>.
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
        reward: str | Callable[..., Sequence[float]] = DEFAULT_REWARD,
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
        super().__init__(lr=default if lr is None else lr, **kwargs)
        self.objective = Objective(
            kl_coef, missing_eos_penalty, normalise_reward, gamma, lam, clip, value_clip, value_coef
        )
        self._reward = reward
        self.hparams["reward"] = name_reward(reward)  # a checkpoint holds plain values only
        self.scale: Scale | None = None  # fixed by the first round
        self.held_out: dict[str, HeldOut] = {}  # by split, from the latest evaluation
        self._experience: Experience | None = None
        self._drawn: list[HeldOut] = []
        self._starts: dict[tuple[bool, int], list[Episode]] = {}  # the reference's replies, which never change

    @cached_property
    def reward(self) -> Reward:
        """The reward, which is opened on first use: replying and exporting need none."""
        return open_reward(
            self._reward, self.hparams["reward_label"], self.hparams["reward_sees"], self.source.trust_remote_code
        )

    @property
    def rollouts(self) -> Rollouts:
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        return Rollouts(self, self.reward, self.hparams["answer_after"], data.packer, data.rollout_batch_size)

    def resolved_settings(self) -> dict[str, Any]:
        return super().resolved_settings() | {"reward": self.hparams["reward"]}

    def setup(self, stage: str) -> None:
        """Load the reward's weights, here because under ZeRO-3 those loaded in `configure_model` are sharded."""
        if stage != "predict":
            with torch.random.fork_rng(devices=[]):
                self.reward.load(self.trainer.strategy.root_device, self.frozen_dtype)

    def loss(self, batch: EpisodeBatch) -> Loss:
        log_probs, values = self(batch.text)
        return self.objective.loss(log_probs, values, batch)

    def loss_batches(self, fixed: Sequence[Round]) -> list[EpisodeBatch]:
        """Sample the present policy's replies to the fixed prompts, and return them as the batches of a first pass."""
        rollouts = self.rollouts
        prompts = [prompt for fixed_round in fixed for prompt in fixed_round.prompts]
        episodes = self._draw(whole := Round(fixed[0].name, prompts))
        experience = Experience(whole.name, episodes, self.objective, self.scale or self.objective.fit_scale(episodes))
        bounds = pairwise([0, *accumulate(len(fixed_round.prompts) for fixed_round in fixed)])
        return [experience.batch(rollouts.packer, prompts, range(*bound)) for bound in bounds]

    def on_train_batch_start(self, share: Share[Minibatch], batch_idx: int) -> None:
        super().on_train_batch_start(share, batch_idx)
        current = share.batch.round
        if self._experience is None or self._experience.name != current.name:
            episodes = self._draw(current)
            if not self.scale and len(episodes) > 1 == len({episode.reward for episode in episodes}):
                rank_zero_warn(
                    f"All replies of the first round have the reward {episodes[0].reward}. Check the reward."
                )
            self.scale = self.scale or self.objective.fit_scale(episodes)
            self._experience = Experience(current.name, episodes, self.objective, self.scale)
            self._log_samples(current, episodes)

    def training_step(self, share: Share[Minibatch], batch_idx: int) -> Tensor:
        minibatch = share.batch
        experience = self._experience
        assert experience is not None
        batch = experience.batch(self.rollouts.packer, minibatch.round.prompts, minibatch.local_indices)
        batch = move_data_to_device(batch, self.device)
        if (batch_idx + 1) % self.trainer.accumulate_grad_batches == 0:
            for name, value in experience.metrics.items():  # all ranks have the same
                self.log(f"train/{name}", value, prog_bar=name in ("reward", "kl"), batch_size=1)
        tokens = sum(len(experience.episodes[index].ids) for index in minibatch.indices)
        return super().training_step(Share(batch, tokens, share.size), batch_idx)

    def validation_step(self, share: Share[Round]) -> None:
        current = share.batch
        if (key := (self.trainer.testing, current.prompts[0].number)) not in self._starts:
            self._starts[key] = self.rollouts.draw(current, from_reference=True)
        self._drawn.append(HeldOut(current.prompts, self.rollouts.draw(current), self._starts[key]))

    def test_step(self, share: Share[Round]) -> None:
        self.validation_step(share)

    def on_validation_epoch_end(self) -> None:
        self._evaluate("val")

    def on_test_epoch_end(self) -> None:
        self._evaluate("test")

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Add the round's episodes. They came from weights that are gone, so resuming in mid-round needs them."""
        super().on_save_checkpoint(checkpoint)
        if (experience := self._experience) and self.scale:
            episodes = list(map(asdict, experience.episodes))
            checkpoint["ppo"] = {"round": experience.name, "episodes": episodes, "scale": astuple(self.scale)}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if stored := checkpoint.get("ppo"):
            self.scale = Scale(*stored["scale"])
            episodes = [Episode(**fields) for fields in stored["episodes"]]
            self._experience = Experience(stored["round"], episodes, self.objective, self.scale)

    def _draw(self, current: Round) -> list[Episode]:
        # Outside a step, so that autocast's cache of weights without gradients ends before training reads it.
        with self.trainer.precision_plugin.forward_context():
            return self.rollouts.draw(current)

    def _evaluate(self, split: str) -> None:
        drawn = self._drawn
        self._drawn = []
        if not drawn:
            return
        self.held_out[split] = held_out = HeldOut.join(drawn)
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
            scale = self.scale or self.objective.fit_scale(held_out.starts)
            returns = [self.objective.token_rewards(episode, scale).sum().item() for episode in held_out.episodes]
            metrics = score_held_out(held_out) | {"loss": -fmean(returns)}
            for name in ("reward", "kl", "loss"):
                self.log(f"val/{name}", metrics[name], prog_bar=name == "reward", sync_dist=True, reduce_fx="max")

    def _log_samples(self, current: Round, episodes: list[Episode]) -> None:
        pairs = islice(zip(current.prompts, episodes, strict=True), LOGGED_SAMPLES)
        lines = [
            f"{episode.reward:+.2f} | {prompt.example.prompt[-200:]} | {episode.text}" for prompt, episode in pairs
        ]
        for logger in self.loggers:
            if isinstance(logger, TensorBoardLogger):
                logger.experiment.add_text("train/samples", indent("\n".join(lines), "    "), self.global_step)
