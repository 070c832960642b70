"""A prompt with its answer and two traces that lead to it, and what each arm of the study trains on."""

import random
import re
from itertools import permutations
from typing import Annotated, Any, Literal

from pydantic import field_validator

from datamodules.records import Record, Text
from datamodules.stored_formats import FORMAT_VERSIONS, known_format

FINAL = "Final answer:"
PHASES = ("explore", "weigh", "commit")  # hot, cooling and cold
_OTHER_ORDERS = [order for order in permutations(PHASES) if order != PHASES]
HEADING = re.compile(rf"\b(?:Reasoning|Explore|Weigh|Commit):|{FINAL}")
Arm = Literal["rlhf", "sft", "cot", "shuffled", "annealing"]
PAPER_ARMS: tuple[Arm, ...] = ("rlhf", "sft", "cot", "annealing")
REASONING_ARMS: tuple[Arm, ...] = ("cot", "shuffled", "annealing")
TUNED_ARMS: tuple[Arm, ...] = ("sft", *REASONING_ARMS)


class Traced(Record):
    """A prompt with its answers, its standard trace and the three phases of its annealing trace."""

    format_version: Annotated[int, known_format("traces")] = FORMAT_VERSIONS["traces"]
    id: str = ""
    group: str = ""  # rows of one group stay on one side of a split. By default, those of one prompt
    teacher: str = ""
    prompt: Text
    answer: Text
    rejected: Text  # a worse answer, for the reward model
    standard: Text
    explore: Text
    weigh: Text
    commit: Text

    @field_validator("answer", "rejected", "standard", *PHASES)
    @classmethod
    def _without_marker(cls, text: str) -> str:
        if FINAL in text:
            raise ValueError(f"holds {FINAL!r}, which marks where a trace ends. Remove it")
        return text

    def reply(self, arm: Arm) -> str:
        """Return what an arm trains on. `shuffled` has the phases in any other order, which the prompt fixes."""
        if arm not in REASONING_ARMS:
            return self.answer
        if arm == "cot":
            return f"Reasoning: {self.standard}\n{FINAL} {self.answer}"
        order = PHASES if arm == "annealing" else random.Random(self.prompt).choice(_OTHER_ORDERS)
        phases = [f"{phase.capitalize()}: {getattr(self, phase)}" for phase in order]
        return "\n".join([*phases, f"{FINAL} {self.answer}"])

    def asking_for(self, word_limit: int) -> "Traced":
        """Return the row with a request for a short reply at the end of its prompt."""
        request = f"Your response should contain less than {word_limit} words."
        return self.model_copy(update={"prompt": f"{self.prompt}\n\n{request}"})

    def as_lesson(self, arm: Arm) -> dict[str, Any]:
        return {"prompt": _turn("user", self.prompt), "completion": _turn("assistant", self.reply(arm))}

    def as_pair(self, arm: Arm = "sft") -> dict[str, Any]:
        """Return the answer and the worse one as a pair, each after the arm's trace, if it has one."""
        sides = {"chosen": self.reply(arm), "rejected": self.model_copy(update={"answer": self.rejected}).reply(arm)}
        return {"prompt": _turn("user", self.prompt)} | {side: _turn("assistant", text) for side, text in sides.items()}


def _turn(role: str, text: str) -> list[dict[str, str]]:
    return [{"role": role, "content": text}]
