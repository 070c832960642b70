"""What every kind of reward is: something that gives each sampled reply a finite number."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch

from datamodules import InputError
from datamodules.ppo import Prompt
from datamodules.text import Conversation, Example


class Reward(ABC):
    """Scores replies. Each rank holds a whole one, outside the module that trains. Making it loads no weights."""

    def load(self, device: torch.device, dtype: torch.dtype) -> None:  # noqa: B027 (a function has none)
        """Load the weights, if there are any."""

    def __call__(
        self, prompts: Sequence[Prompt], answers: Sequence[str], reply_ids: Sequence[list[int]] = ()
    ) -> list[float]:
        """Return the reward of each answer, and refuse one that is not finite.

        Args:
            prompts: What was asked.
            answers: The text of each reply, or of its final answer alone.
            reply_ids: The tokens of each whole reply.
        """
        rewards = self.score(prompts, answers, reply_ids)
        for prompt, answer, reward in zip(prompts, answers, rewards, strict=True):
            if not math.isfinite(reward):
                raise InputError(f"The reward is {reward} for the reply {answer[:80]!r} to {prompt.example.place}.")
        return rewards

    @abstractmethod
    def score(self, prompts: Sequence[Prompt], answers: Sequence[str], reply_ids: Sequence[list[int]]) -> list[float]:
        """Return the reward of each answer."""


def request_text(example: Example) -> str:
    """Return what a reply answers: a conversation's last message before it, or a passage's prompt."""
    return example.asked[-1]["content"] if isinstance(example, Conversation) else example.opening
