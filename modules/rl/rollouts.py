"""Sampling a round's replies over all ranks, and scoring them."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from enum import Flag, auto

import torch
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor

from datamodules import InputError
from datamodules.batching import Packer
from datamodules.ppo import Prompt, Round
from datamodules.text.batches import pack_prompts
from modules.backbone import Sampler, generate
from modules.ranks import gather_in_order, rank_and_count
from modules.rl.episodes import Episode, pack_replies
from modules.rl.weighted_rewards import WeightedRewards
from modules.training.loss import NotFinite
from modules.training.policy import Policy


class Read(Flag):
    """Whose log-probabilities of the sampled replies to compute. Each takes a pass over them."""

    NEITHER = 0
    POLICY = auto()
    REFERENCE = auto()
    BOTH = POLICY | REFERENCE


@dataclass
class Rollouts:
    """Samples replies from the policy, and scores them.

    All ranks make the same calls, and all get every episode, so that advantages and minibatches ignore the ranks.

    Attributes:
        policy: Whose replies they are. Called on a batch, it gives each target's log-probability and any value.
        temperature: Divides the logits.
        rewards: What scores them.
        answer_after: The rewards see only what follows the last of these.
        prompt_packer: Lays the prompts out for sampling.
        packer: Lays them out with their replies.
        batch_size: Replies that a device samples at once.
    """

    policy: Policy
    temperature: float
    rewards: WeightedRewards
    answer_after: str | None
    prompt_packer: Packer
    packer: Packer
    batch_size: int

    @torch.no_grad()
    def draw(self, current: Round, read: Read = Read.BOTH, from_reference: bool = False) -> list[Episode]:
        """Sample and reward a reply to each of a round's prompts, from the policy or from the reference."""
        rank, ranks = rank_and_count()
        prompts = current.prompts
        size = min(self.batch_size, math.ceil(len(prompts) / ranks))
        batches: list[list[Episode | str]] = []
        for start in range(0, len(prompts), size * ranks):
            local_prompts = prompts[start + rank * size :][:size]
            try:  # under ZeRO-3 no rank may sit a pass out
                drawn = self._draw(current.name, local_prompts or prompts[:1], read, from_reference)
                batches.append([*drawn[: len(local_prompts)]])
            except InputError as error:  # the other ranks would wait for this one for ever
                batches.append([str(error)])
        episodes = gather_in_order(batches)
        if faults := [episode for episode in episodes if isinstance(episode, str)]:
            raise InputError(faults[0])
        return [episode for episode in episodes if isinstance(episode, Episode)]

    def _draw(self, name: str, prompts: Sequence[Prompt], read: Read, from_reference: bool) -> list[Episode]:
        replies, entropies = self._sample(name, prompts, from_reference)
        log_probs, reference_log_probs, values = self._read(prompts, replies, read)
        texts, finished = zip(*(self.policy.chat.read_reply(ids, strip=False) for ids in replies), strict=True)
        answers = list(map(self._answer, texts))
        totals, by_name = self.rewards(prompts, [answer or "" for answer in answers], replies)
        return [
            Episode(
                ids,
                texts[index],
                finished[index],
                answers[index] is not None,
                totals[index],
                entropies[index],
                log_probs[index],
                reference_log_probs[index],
                values[index],
                by_name[index],
            )
            for index, ids in enumerate(replies)
        ]

    def _sample(
        self, name: str, prompts: Sequence[Prompt], from_reference: bool
    ) -> tuple[list[list[int]], list[float]]:
        """Return a reply to each prompt, and the sum of the entropies at its tokens."""
        policy = self.policy
        batch = pack_prompts(self.prompt_packer, [(prompt.ids, prompt.limit) for prompt in prompts])
        batch = move_data_to_device(batch, policy.device)
        seeds = [f"{name}/{prompt.name}" for prompt in prompts]
        sampler = Sampler(seeds, max(batch.limits), self.temperature, policy.device)
        backbone, context = policy.as_reference() if from_reference else (policy.backbone, nullcontext())
        with context:
            replies = generate(backbone, batch.rows, batch.tips, batch.limits, policy.chat.stop_ids, choose=sampler)
        return replies, sampler.entropies.sum(1).tolist()

    def _read(self, prompts: Sequence[Prompt], replies: list[list[int]], read: Read) -> list[list[Tensor]]:
        """Return the policy's log-probabilities, the reference's and the values, each as a tensor for every reply.

        It is a whole pass, as in training, so no cache's rounding enters the ratio.
        """
        log_probs = reference = values = None
        if read:
            batch = move_data_to_device(pack_replies(self.packer, prompts, replies), self.policy.device)
        if Read.POLICY in read:
            log_probs, values = self.policy(batch)
        if Read.REFERENCE in read:
            backbone, context = self.policy.as_reference()
            with context:
                reference, _ = backbone.log_probs_and_states(batch.rows, batch.targets, self.temperature)
        return [self._split(series, replies) for series in (log_probs, reference, values)]

    def _split(self, series: Tensor | None, replies: list[list[int]]) -> list[Tensor]:
        if series is None:
            return [torch.empty(0) for _ in replies]
        on_host = series.cpu()
        if not on_host.isfinite().all():
            raise NotFinite(f"The policy at step {self.policy.global_step}")
        return [part.clone() for part in on_host.split(list(map(len, replies)))]  # a view would be pickled whole

    def _answer(self, text: str) -> str | None:
        if not self.answer_after:
            return text
        _, marker, answer = text.rpartition(self.answer_after)
        return answer.strip() if marker else None
