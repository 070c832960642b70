"""Sampled replies, and what a round of them leaves to train on."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from datamodules.batching import Packer
from datamodules.ppo import Prompt
from datamodules.text.batches import TextBatch, pack_texts
from datamodules.text.encoding import Encoded


@dataclass
class Episode:
    """A reply, with what the policy that drew it made of each token. A tensor that was not asked for is empty."""

    ids: list[int]  # with the token that ended it
    text: str
    finished: bool  # it ended before its limit
    answered: bool  # it holds the marker of its final answer, if there is one
    reward: float
    entropy: float  # summed over its tokens
    log_probs: Tensor  # [tokens]
    reference_log_probs: Tensor
    values: Tensor
    rewards: dict[str, float] = field(default_factory=dict)  # by name and unweighted, if there are several

    @property
    def is_whole(self) -> bool:
        """Whether it ended by itself and holds its final answer, and so pays no penalty."""
        return self.finished and self.answered

    @property
    def kl(self) -> float:
        """The value of log policy(reply) - log reference(reply), whose mean over samples is the KL divergence."""
        return (self.log_probs - self.reference_log_probs).sum().item()


class Experience(ABC):
    """A round's episodes, with whatever an algorithm has worked out from their rewards.

    Attributes:
        name: The round's.
        episodes: The replies to its prompts, in their order.
        metrics: To be logged at each of its steps.
    """

    name: str
    episodes: list[Episode]
    metrics: dict[str, float]

    @abstractmethod
    def batch(self, packer: Packer, prompts: Sequence[Prompt], places: Sequence[int]) -> Any:
        """Pack for the loss the replies to those of the round's `prompts` that are at these places."""

    @abstractmethod
    def count_tokens(self, places: Sequence[int]) -> int:
        """Return the number of tokens in the replies to the prompts at these places."""


def pack_replies(packer: Packer, prompts: Sequence[Prompt], replies: Sequence[list[int]]) -> TextBatch:
    """Pack each prompt with its reply, whose tokens are the targets."""
    return pack_texts(packer, [Encoded.of_reply(prompt.ids, ids) for prompt, ids in zip(prompts, replies, strict=True)])
