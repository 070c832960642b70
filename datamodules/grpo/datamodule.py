"""The data module for GRPO."""

from dataclasses import replace
from typing import Any

from datamodules.batching import ChatFormat, Packer
from datamodules.grpo.builtin import generate_questions
from datamodules.ppo import PromptDataModule
from datamodules.splits import Split

SAMPLING_ROW_TOKENS = 128  # of prompts in a row. A group's replies join their prompt's, however long that is


class GroupDataModule(PromptDataModule):
    """Prompts, each of which is computed once for a whole group of replies.

    Args:
        chat: The model's chat format.
        batch_size: Prompts per device and step, each with its group of replies.
        max_row_tokens: Where a tree continues in a new row, in training. A group that is split repeats its prompt.
    """

    builtin_description = "synthetic built-in questions"

    def __init__(
        self,
        chat: ChatFormat,
        batch_size: int = 4,
        minibatches: int = 1,
        ppo_epochs: int = 1,
        rollout_batch_size: int = 64,
        builtin_sizes: tuple[int, int, int] = (320, 128, 128),
        max_new_tokens: int = 32,
        max_row_tokens: int = 4096,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            chat,
            batch_size=batch_size,
            minibatches=minibatches,
            ppo_epochs=ppo_epochs,
            rollout_batch_size=rollout_batch_size,
            builtin_sizes=builtin_sizes,
            max_new_tokens=max_new_tokens,
            max_row_tokens=max_row_tokens,
            **kwargs,
        )

    @property
    def prompt_packer(self) -> Packer:
        """A packer of short rows, since each new token attends over its whole row and every group adds many."""
        return replace(self.packer, max_row_tokens=min(self.packer.max_row_tokens, SAMPLING_ROW_TOKENS))

    def _generate(self, split: Split, count: int) -> list[Any]:
        questions = generate_questions(split, count, self.seed)
        for prompt, answer in questions:
            self._cells_by_place[prompt.place] = {"prompt": prompt.messages, "answer": answer}
        return [prompt for prompt, _ in questions]
