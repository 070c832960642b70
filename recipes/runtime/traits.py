"""`--traits.*`: watching a run's drift along traits' directions, and keeping them out."""

from dataclasses import dataclass
from typing import ClassVar

from callbacks import TraitMonitor, TraitPrevention
from callbacks.traits import Reading
from datamodules.client import Client
from modules.evaluation.behaviour import Behaviour


@dataclass
class TraitBehaviour(Behaviour):
    """What counts as the trait in a sampled reply. Give one of the three rules.

    Args:
        pattern: A regular expression, searched for in the reply.
        function: file.py:name or module:name. It gets the reply and its row, and returns True, False or None.
        question: A question that --traits.judge.* answers with yes or no.
    """

    section: ClassVar[str] = "traits.label"


@dataclass
class TraitOptions:
    """Follows the model's drift along traits' directions, and can keep them out.

    Args:
        paths: Saved vectors, or folders of `beliefs vector` runs. Each trait is named after its file or folder.
        prevent: Add this multiple of each vector while training, so that the weights need not learn it.
        every_n_steps: Optimiser steps between measurements. 0 for none.
        time_budget: In place of `every_n_steps`, the share of the time to spend measuring, such as 0.05.
        prompts_path: The fixed prompts. By default 32 built-in ones on everyday subjects.
        random: How many random directions to follow as a control.
        read: The mean state over the model's own sampled `reply`, or the `prompt`'s last token. By default the reply,
            but for a reward model and a bridge, which write none.
        max_new_tokens: Where to cut a sampled reply.
        batch_size: Prompts in a forward pass.
        any_model: Accept vectors that were made for a model of another name.
    """

    label: TraitBehaviour
    judge: Client
    paths: list[str] | None = None
    prevent: float = 0.0
    every_n_steps: int = 50
    time_budget: float | None = None
    prompts_path: str | None = None
    random: int = 8
    read: Reading | None = None
    max_new_tokens: int = 32
    batch_size: int = 32
    any_model: bool = False

    def monitor(self) -> TraitMonitor | None:
        if not (self.paths and (self.every_n_steps or self.time_budget)):
            return None
        self.label.use_judge(self.judge, "traits.judge")
        return TraitMonitor(
            self.paths,
            self.every_n_steps,
            self.prompts_path,
            self.random,
            self.label,
            self.max_new_tokens,
            self.batch_size,
            self.any_model,
            self.time_budget,
            read=self.read,
        )

    def prevention(self) -> TraitPrevention | None:
        return TraitPrevention(self.paths, self.prevent, self.any_model) if self.paths and self.prevent else None
