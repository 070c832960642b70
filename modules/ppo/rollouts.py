"""Sampling a round's replies over all ranks, and scoring them."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from lightning.pytorch.utilities import move_data_to_device

from datamodules import InputError
from datamodules.batching import Packer
from datamodules.ppo import Prompt, Round
from datamodules.text.batches import pack_prompts
from modules.backbone import Sampler, generate
from modules.ppo.episodes import Episode, pack_replies
from modules.ppo.policy import Policy
from modules.ranks import gather_in_order, rank_and_count
from modules.rl.rewards import Reward
from modules.training.loss import NotFinite


@dataclass
class Rollouts:
    """Samples replies from the policy, and scores them.

    All ranks make the same calls, and all get every episode, so that whitening and minibatches ignore the ranks.
    """

    policy: Policy
    reward: Reward
    answer_after: str | None
    packer: Packer
    batch_size: int

    @torch.no_grad()
    def draw(self, current: Round, from_reference: bool = False) -> list[Episode]:
        """Sample and reward a reply to each of a round's prompts.

        Replies from the reference are only rewarded: their log-probabilities and values are empty.
        """
        rank, ranks = rank_and_count()
        prompts = current.prompts
        size = min(self.batch_size, math.ceil(len(prompts) / ranks))
        batches: list[list[Episode | str]] = []
        for start in range(0, len(prompts), size * ranks):
            local_prompts = prompts[start + rank * size :][:size]
            try:  # under ZeRO-3 no rank may sit a pass out
                batches.append(
                    [*self._draw(current.name, local_prompts or prompts[:1], from_reference)[: len(local_prompts)]]
                )
            except InputError as error:  # the other ranks would wait for this one for ever
                batches.append([str(error)])
        episodes = gather_in_order(batches)
        if faults := [episode for episode in episodes if isinstance(episode, str)]:
            raise InputError(faults[0])
        return [episode for episode in episodes if isinstance(episode, Episode)]

    def _draw(self, name: str, prompts: Sequence[Prompt], from_reference: bool) -> list[Episode]:
        policy = self.policy
        device = self.policy.device
        backbone, context = policy.as_reference() if from_reference else (policy.backbone, nullcontext())
        batch = move_data_to_device(
            pack_prompts(self.packer, [(prompt.ids, prompt.limit) for prompt in prompts]), device
        )
        sampler = Sampler(
            [f"{name}/{prompt.number}" for prompt in prompts], max(batch.limits), policy.temperature, device
        )
        with context:
            replies = generate(backbone, batch.rows, batch.tips, batch.limits, policy.chat.stop_ids, choose=sampler)
        tokens = torch.empty(3, 0).tensor_split(len(replies), 1) if from_reference else self._read(prompts, replies)
        if not all(token.isfinite().all() for token in tokens):
            raise NotFinite(f"The policy at step {policy.global_step}")

        texts, finished = zip(*(policy.chat.read_reply(ids, strip=False) for ids in replies), strict=True)
        answers = list(map(self._answer, texts))
        rewards = self.reward(prompts, [answer or "" for answer in answers], replies)
        entropies = sampler.entropies.sum(1).tolist()
        return [
            Episode(
                ids,
                texts[index],
                finished[index],
                answers[index] is not None,
                rewards[index],
                entropies[index],
                *map(torch.clone, token_values),
            )
            for index, (ids, token_values) in enumerate(zip(replies, tokens, strict=True))
        ]

    def _read(self, prompts: Sequence[Prompt], replies: list[list[int]]) -> Sequence[torch.Tensor]:
        """Return each reply's log-probabilities, the reference's, and its values, as [3, tokens].

        It is a whole pass, as in training, so no cache's rounding enters the ratio.
        """
        batch = move_data_to_device(pack_replies(self.packer, prompts, replies), self.policy.device)
        log_probs, values = self.policy(batch)
        backbone, context = self.policy.as_reference()
        with context:
            reference, _ = backbone.log_probs_and_states(batch.rows, batch.targets, self.policy.temperature)
        return torch.stack([log_probs, reference, values]).cpu().split(list(map(len, replies)), 1)

    def _answer(self, text: str) -> str | None:
        if not self.answer_after:
            return text
        _, marker, answer = text.rpartition(self.answer_after)
        return answer.strip() if marker else None
