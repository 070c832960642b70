"""What every theory-of-mind source is read into."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

# For speakers who come without names: a token each in common vocabularies, and easier to tell apart than two numbers.
NAMES = ("Alice", "Bob")
Task = Literal["negotiate", "persuade"]


@dataclass
class Question:
    """A question on a dialogue, with its answer and its choices where those are known."""

    text: str
    answer: str | None = None  # None only when predicting
    choices: tuple[str, ...] = ()  # with none, the answer is generated
    kind: str | None = None  # belief, desire, intention, or a user's own
    agent: str | None = None  # whose mental state it asks about
    false_belief: bool | None = None  # set where a belief was put to the test: whether it ended up false


@dataclass
class Scene:
    """A conversation as far as some turn, and the questions on it at that point."""

    conversation: str
    turns: tuple[str, ...]
    questions: tuple[Question, ...]
    place: str  # where it came from, for messages
    task: Task = "negotiate"

    @property
    def dialogue(self) -> str:
        return "".join(f"{turn}\n" for turn in self.turns)


def by_conversation(scenes: Iterable[Scene]) -> list[list[Scene]]:
    """Group scenes by the conversation that they are part of."""
    grouped = defaultdict(list)
    for scene in scenes:
        grouped[scene.conversation].append(scene)
    return list(grouped.values())


def swap_names(scene: Scene) -> Scene:
    """Return the same scene, as a conversation of its own in which the two `NAMES` have changed places."""

    def swap(text: str) -> str:
        return re.sub(rf"\b({'|'.join(NAMES)})\b", lambda name: NAMES[name[0] == NAMES[0]], text)

    questions = tuple(
        replace(
            question,
            text=swap(question.text),
            answer=question.answer and swap(question.answer),
            choices=(*map(swap, question.choices),),
        )
        for question in scene.questions
    )
    return Scene(f"{scene.conversation} (names swapped)", tuple(map(swap, scene.turns)), questions, scene.place)
