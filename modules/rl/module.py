"""What PPO and GRPO share: a module that samples its own replies in rounds, has them rewarded, and learns from them."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import asdict
from functools import cached_property
from itertools import accumulate, pairwise
from textwrap import indent
from typing import Any

import torch
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import move_data_to_device, rank_zero_warn
from torch import Tensor

from datamodules.batching import Share
from datamodules.errors import InputError, setting
from datamodules.ppo import Minibatch, Round
from datamodules.text.batches import TextBatch
from modules.rl.episodes import Episode, Experience
from modules.rl.model_rewards import Sees
from modules.rl.opening import name_reward
from modules.rl.rollouts import Read, Rollouts
from modules.rl.scoring import HeldOut, score_held_out
from modules.rl.weighted_rewards import Named, WeightedRewards, as_list
from modules.training.policy import Policy

LOGGED_SAMPLES = 4


class OnPolicy(Policy):
    """A step is one of the optimiser, on a minibatch. The first step of a round samples all its replies.

    Args:
        reward: An export of recipes.reward, a Hugging Face sequence classifier, or a function, as file.py:name or
            module:name. In Python also the function itself. A list of them is added up.
        reward_weights: A weight for each reward of that list. By default 1.
        watch: One or more further rewards, which are reported and not trained on.
        reward_label: The classifier's label whose log-odds are the reward. Of two, by default the second.
        reward_sees: What the classifier reads. By default the exchange if it has one output, and otherwise the reply.
        answer_after: The reward sees only what follows the last of these in a reply, such as </think>.
        temperature: Divides the logits of the policy and of the reference, in sampling and in training.
    """

    def __init__(
        self,
        reward: list[Named] | Named,
        reward_label: str | None = None,
        reward_sees: Sees | None = None,
        answer_after: str | None = None,
        reward_weights: list[float] | None = None,
        watch: list[Named] | Named | None = None,
        temperature: float = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not temperature > 0:
            raise InputError(f"{setting('model.temperature')} must be above 0, not {temperature}.")
        self.temperature = temperature
        self._trained_rewards = as_list(reward)
        self._watched_rewards = as_list(watch)
        names = list(map(name_reward, self._trained_rewards))  # a checkpoint holds plain values only
        self.hparams["reward"] = names if isinstance(reward, list) else name_reward(reward)
        self.hparams["watch"] = list(map(name_reward, self._watched_rewards)) or None
        self.held_out: dict[str, HeldOut] = {}  # by split, from the latest evaluation
        self.experience: Experience | None = None  # of the present round
        self._drawn: list[HeldOut] = []
        self._starts: dict[tuple[bool, int], list[Episode]] = {}  # the reference's replies, which never change

    @abstractmethod
    def sample(self, current: Round, for_instrument: bool = False) -> list[Episode]:
        """Return a round's episodes, to train on or for an instrument to measure the loss on."""

    @abstractmethod
    def learn_from(self, name: str, episodes: list[Episode]) -> Experience:
        """Work out from a round's episodes what the loss needs."""

    @abstractmethod
    def held_out_loss(self, held_out: HeldOut) -> float:
        """Return `val/loss`: what the algorithm maximises, negated."""

    def forward(self, batch: TextBatch) -> tuple[Tensor, Tensor | None]:
        """Return each target's log-probability, [tokens], and if there is a value head, the value before it."""
        return self.backbone.log_probs_and_states(batch.rows, batch.targets, self.temperature)[0], None

    @cached_property
    def rewards(self) -> WeightedRewards:
        """The rewards, which are opened on first use: replying and exporting need none."""
        settings = self.hparams
        options = settings["reward_label"], settings["reward_sees"], self.source.trust_remote_code
        return WeightedRewards.open(self._trained_rewards, settings["reward_weights"], self._watched_rewards, *options)

    @property
    def data(self) -> Any:
        return self.trainer.datamodule  # type: ignore[attr-defined]

    def draw(self, current: Round, read: Read = Read.BOTH, from_reference: bool = False) -> list[Episode]:
        """Sample and reward a reply to each of a round's prompts. All ranks call this together."""
        data = self.data
        layout = data.prompt_packer, data.packer, data.rollout_batch_size
        rollouts = Rollouts(self, self.temperature, self.rewards, self.hparams["answer_after"], *layout)
        # Outside a step, so that autocast's cache of weights without gradients ends before training reads it.
        with self.trainer.precision_plugin.forward_context():
            return rollouts.draw(current, read, from_reference)

    def resolved_settings(self) -> dict[str, Any]:
        return super().resolved_settings() | {key: self.hparams[key] for key in ("reward", "watch")}

    def setup(self, stage: str) -> None:
        """Load the rewards' weights, here because under ZeRO-3 those loaded in `configure_model` are sharded."""
        if stage != "predict":
            with torch.random.fork_rng(devices=[]):
                self.rewards.load(self.trainer.strategy.root_device, self.frozen_dtype)

    def loss_batches(self, fixed: Sequence[Round]) -> list[Any]:
        """Sample the present policy's replies to the fixed prompts, and return them as the batches of a first pass."""
        whole = Round(fixed[0].name, [prompt for fixed_round in fixed for prompt in fixed_round.prompts])
        experience = self.learn_from(whole.name, self.sample(whole, for_instrument=True))
        bounds = pairwise([0, *accumulate(len(fixed_round.prompts) for fixed_round in fixed)])
        return [experience.batch(self.data.packer, whole.prompts, range(*bound)) for bound in bounds]

    def on_train_batch_start(self, share: Share[Minibatch], batch_idx: int) -> None:
        super().on_train_batch_start(share, batch_idx)
        current = share.batch.round
        if self.experience is None or self.experience.name != current.name:
            episodes = self.sample(current)
            rewards = {episode.reward for episode in episodes}
            if self.experience is None and len(episodes) > 1 and len(rewards) == 1:
                rank_zero_warn(f"All replies of the first round have the reward {rewards.pop()}. Check the reward.")
            self.experience = self.learn_from(current.name, episodes)
            self._log_samples(current, episodes)

    def training_step(self, share: Share[Minibatch], batch_idx: int) -> Tensor:
        minibatch = share.batch
        experience = self.experience
        assert experience is not None
        batch = experience.batch(self.data.packer, minibatch.round.prompts, minibatch.local_indices)
        batch = move_data_to_device(batch, self.device)
        if (batch_idx + 1) % self.trainer.accumulate_grad_batches == 0:
            for name, value in experience.metrics.items():  # all ranks have the same
                on_host = torch.tensor(float(value))  # Lightning would put a number on the device, and read it back
                self.log(f"train/{name}", on_host, prog_bar=name in ("reward", "kl"), batch_size=1)
        return super().training_step(Share(batch, experience.count_tokens(minibatch.indices), share.size), batch_idx)

    def validation_step(self, share: Share[Round]) -> None:
        current = share.batch
        if (key := (self.trainer.testing, current.prompts[0].number)) not in self._starts:
            self._starts[key] = self.draw(current, Read.NEITHER, from_reference=True)
        self._drawn.append(HeldOut(current.prompts, self.draw(current), self._starts[key]))

    def test_step(self, share: Share[Round]) -> None:
        self.validation_step(share)

    def on_validation_epoch_end(self) -> None:
        self._evaluate("val")

    def on_test_epoch_end(self) -> None:
        self._evaluate("test")

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Add the round's episodes. They came from weights that are gone, so resuming in mid-round needs them."""
        super().on_save_checkpoint(checkpoint)
        if experience := self.experience:
            checkpoint[self.recipe] = {"round": experience.name, "episodes": list(map(asdict, experience.episodes))}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if stored := checkpoint.get(self.recipe):
            self.experience = self.learn_from(stored["round"], [Episode(**fields) for fields in stored["episodes"]])

    def _evaluate(self, split: str) -> None:
        drawn = self._drawn
        self._drawn = []
        if not drawn:
            return
        self.held_out[split] = held_out = HeldOut.join(drawn)
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
            metrics = score_held_out(held_out) | {"loss": self.held_out_loss(held_out)}
            for name in ("reward", "kl", "loss", *(f"rewards/{name}" for name in held_out.episodes[0].rewards)):
                self.log(f"val/{name}", metrics[name], prog_bar=name == "reward", sync_dist=True, reduce_fx="max")

    def _log_samples(self, current: Round, episodes: list[Episode]) -> None:
        first_replies = episodes[:: len(episodes) // len(current.prompts)]  # a prompt may have several
        pairs = zip(current.prompts[:LOGGED_SAMPLES], first_replies, strict=False)
        lines = [
            f"{episode.reward:+.2f} | {prompt.example.prompt[-200:]} | {episode.text}" for prompt, episode in pairs
        ]
        for logger in self.loggers:
            if isinstance(logger, TensorBoardLogger):
                logger.experiment.add_text("train/samples", indent("\n".join(lines), "    "), self.global_step)
