"""Sampled replies, and the batches that are made of them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from datamodules.batching import Packer
from datamodules.ppo import Prompt
from datamodules.text.batches import TextBatch, pack_texts
from datamodules.text.encoding import Encoded


@dataclass
class Episode:
    """A reply, with what the policy that drew it made of each token."""

    ids: list[int]  # with the token that ended it
    text: str
    finished: bool  # it ended before its limit
    answered: bool  # it holds the marker of its final answer, if there is one
    reward: float
    entropy: float  # summed over its tokens
    log_probs: Tensor  # [tokens]
    reference_log_probs: Tensor
    values: Tensor

    @property
    def kl(self) -> float:
        """The value of log policy(reply) - log reference(reply), whose mean over samples is the KL divergence."""
        return (self.log_probs - self.reference_log_probs).sum().item()


@dataclass
class EpisodeBatch:
    """Packed episodes, with what PPO's loss needs for each reply token. Each tensor is [tokens], in target order."""

    text: TextBatch
    log_probs: Tensor
    values: Tensor
    advantages: Tensor
    returns: Tensor


def pack_replies(packer: Packer, prompts: Sequence[Prompt], replies: Sequence[list[int]]) -> TextBatch:
    """Pack each prompt with its reply, whose tokens are the targets."""
    pairs = zip(prompts, replies, strict=True)
    return pack_texts(
        packer, [Encoded(np.array(prompt.ids + ids), np.arange(len(ids)) + len(prompt.ids)) for prompt, ids in pairs]
    )
