"""What every theory-of-mind source is read into."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

# For speakers who come without names: a token each in common vocabularies, and easier to tell apart than two numbers.
NAMES = ("Alice", "Bob")
Task = Literal["negotiate", "persuade"]
# `main` asks what someone believes, wants or intends. `second_order` asks what one takes another to believe, and
# `next_turn` what to say next. `bigtom` marks its stories where they stand beside dialogues. Each is scored apart.
Tier = Literal["main", "second_order", "next_turn", "bigtom"]
_TURN = re.compile(r"([^:\n]{1,40}?)(?: says)?:(?<!\d:(?=\d)) *(.*)", re.DOTALL)  # the colon of 10:30 ends no name


@dataclass
class Question:
    """A question on a dialogue, with its answer and its choices where those are known."""

    text: str
    answer: str | None = None  # None only when predicting
    choices: tuple[str, ...] = ()  # with none, the answer is generated
    kind: str | None = None  # belief, desire, intention, or a user's own
    agent: str | None = None  # whose mental state it asks about
    false_belief: bool | None = None  # set where a belief was put to the test: whether it ended up false
    tier: Tier = "main"
    pair: str | None = None  # what twins differ in, if the dialogue's twin has this question with the other answer
    speaker: str | None = None  # whose turn it is, in a question on the next turn


@dataclass
class Scene:
    """A conversation as far as some turn, and the questions on it at that point.

    Twins are two scenes of one conversation, so they share a split and a training step.
    """

    conversation: str
    turns: tuple[str, ...]
    questions: tuple[Question, ...]
    place: str  # where it came from, for messages
    task: Task = "negotiate"
    unheard: tuple[int, ...] = ()  # the indices of the turns that only their own speaker knows of

    @property
    def dialogue(self) -> str:
        return "".join(f"{turn}\n" for turn in self.turns)


def split_turn(turn: str) -> tuple[str | None, str]:
    """Return a turn's speaker and their words. Narration has no speaker."""
    match = _TURN.match(turn)
    return (match[1], match[2]) if match else (None, turn)


def speakers_in(turns: Iterable[str]) -> list[str]:
    """Return the speakers' names, in the order in which they first speak."""
    return list(dict.fromkeys(speaker for speaker, _ in map(split_turn, turns) if speaker))


def rename(text: str, names: dict[str, str]) -> str:
    """Replace each of `names` where it stands as a whole word, all at once."""
    if not names:
        return text
    longest_first = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    return re.sub(rf"(?<!\w)(?:{longest_first})(?!\w)", lambda name: names[name[0]], text)


def reword(question: Question, change: Callable[[str], str]) -> Question:
    """Return the question with its text, its answer and its choices passed through `change`."""
    return replace(
        question,
        text=change(question.text),
        answer=question.answer and change(question.answer),
        choices=tuple(map(change, question.choices)),
        speaker=question.speaker and change(question.speaker),
    )


def rename_speakers(scene: Scene, names: dict[str, str]) -> Scene:
    """Return the scene with other names, in its turns and in its questions."""
    change = partial(rename, names=names)
    questions = tuple(reword(question, change) for question in scene.questions)
    return replace(scene, turns=tuple(map(change, scene.turns)), questions=questions)


def swap_names(scene: Scene) -> Scene:
    """Return the same scene, as a conversation of its own in which the two `NAMES` have changed places."""
    swapped = rename_speakers(scene, dict(zip(NAMES, reversed(NAMES), strict=True)))
    return replace(swapped, conversation=f"{scene.conversation} (names swapped)")


def by_conversation(scenes: Iterable[Scene]) -> list[list[Scene]]:
    """Group scenes by the conversation that they are part of."""
    grouped = defaultdict(list)
    for scene in scenes:
        grouped[scene.conversation].append(scene)
    return list(grouped.values())


def distinct_scenes(scenes: Iterable[Scene]) -> list[Scene]:
    """Return each scene once, in order. Two rows of a file stay two scenes, even if they are equal."""
    return list({id(scene): scene for scene in scenes}.values())


def main_questions(scenes: Iterable[Scene]) -> list[Scene]:
    """Return the scenes that have questions of the main tier, with those alone."""
    narrowed = [
        replace(scene, questions=tuple(question for question in scene.questions if question.tier == "main"))
        for scene in scenes
    ]
    return [scene for scene in narrowed if scene.questions]


def find_twins(asked: Sequence[tuple[Scene, Question]]) -> list[tuple[int, int]]:
    """Return the places of each two questions that ask the same of two twins, and have different answers."""
    places = defaultdict(list)
    for place, (scene, question) in enumerate(asked):
        if question.pair:
            wording = (question.speaker or question.text, frozenset(question.choices))
            places[scene.conversation, question.tier, question.pair, wording].append(place)
    pairs = [(group[0], group[1]) for group in places.values() if len(group) == 2]
    return [(first, second) for first, second in pairs if asked[first][1].answer != asked[second][1].answer]
