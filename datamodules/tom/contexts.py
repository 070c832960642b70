"""Points in a dialogue at which someone is to speak, and how a model is asked to."""

import random
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle, islice

from datamodules.errors import InputError, setting
from datamodules.tom.builtin_wording import ASIDE
from datamodules.tom.campsite import ITEMS
from datamodules.tom.scene import NAMES, Question, Scene, Task, by_conversation

STAGES = ("middle", "early", "late", "middle")  # dealt in turn, which gives 1:2:1
MIND = {
    "desire": "What does <partner> need?",
    "belief": "What does <partner> think <speaker> needs?",
    "intention": "What does <partner> intend?",
}
_GOALS = {"negotiate": "Negotiate a deal that suits you both.", "persuade": "Win <partner> over to your view."}
_TURN = re.compile(r"([^:\n]{1,40}?)(?: says)?: *(.*)", re.DOTALL)
_WISH = re.compile(rf"(\S+) (?:needs|wants) (\w+|(?:(?:{'|'.join(ITEMS)}) ?)+)")  # one thing, or a campsite's ranking
_ASIDE = re.compile("|".join(re.escape(mark) for marks in ASIDE.values() for mark in marks))


@dataclass(frozen=True)
class Context:
    """A dialogue up to the point at which someone is to speak."""

    turns: tuple[str, ...]
    speaker: str
    task: Task = "negotiate"
    priorities: dict[str, list[str]] = field(default_factory=dict)  # by name, from high to low, where they are known
    utterance: str | None = None  # what was really said next
    stage: str = ""
    scene: Scene | None = None  # the one of its conversation that is nearest in length

    @classmethod
    def after(cls, turns: Sequence[str], speaker: str | None = None, task: Task = "negotiate") -> "Context":
        """Return the context after these turns. By default the speaker is whoever did not speak last."""
        turns = tuple(line.strip() for turn in turns for line in turn.splitlines() if line.strip())
        names = [match[1] for turn in reversed(turns) if (match := _TURN.match(turn))]
        if not names:
            raise InputError('A dialogue is turns that begin with a name, as in "Alice: I need water."')
        return cls(turns, speaker or next(name for name in (*names, *reversed(NAMES)) if name != names[0]), task)

    @property
    def partner(self) -> str:
        names = (match[1] for turn in reversed(self.turns) if (match := _TURN.match(turn)))
        return next(name for name in (*names, *NAMES) if name != self.speaker)

    @property
    def conversation(self) -> str:
        return self.scene.conversation if self.scene else ""

    def instruct(self, known: Sequence[str] = ()) -> Question:
        """Return the request for the next utterance.

        The speaker is told their own priorities, as the people were, and anything `known` of the partner.
        """
        wants = f" You want {', then '.join(wishes)}." if (wishes := self.priorities.get(self.speaker)) else ""
        notes = f" What you can tell of <partner>: {'; '.join(known)}." if known else ""
        text = f"You are <speaker>.{wants}{notes} {_GOALS[self.task]} What do you say next?"
        return Question(self._name(text), self.utterance)

    def ask_mind(self, questions: dict[str, str]) -> list[Question]:
        return [Question(self._name(text), kind=kind) for kind, text in (questions or MIND).items()]

    def with_questions(self, questions: Sequence[Question]) -> Scene:
        return Scene(
            self.conversation, self.turns, tuple(questions), self.scene.place if self.scene else "the dialogue"
        )

    def _name(self, text: str) -> str:
        return text.replace("<partner>", self.partner).replace("<speaker>", self.speaker)


def draw_contexts(scenes: Sequence[Scene], count: int, seed: int) -> list[Context]:
    """Draw contexts from the first, middle and last thirds of conversations, 1:2:1.

    None recurs until all have come up.
    """
    rng = random.Random(seed)
    pools = defaultdict[str, list[Context]](list)
    for rounds in by_conversation(scenes):
        whole = max(reversed(rounds), key=lambda scene: len(scene.turns))
        wishes = [_WISH.fullmatch(question.answer or "") for question in whole.questions if question.kind == "desire"]
        priorities = {wish[1]: wish[2].split() for wish in wishes if wish and wish[2] != "unknown"}
        for index, turn in enumerate(whole.turns):
            if index and (match := _TURN.match(turn)) and match[2] and match[2][0] != "(":  # that is a stage direction
                stage = ("early", "middle", "late")[3 * (index - 1) // (len(whole.turns) - 1)]
                nearest = min(rounds, key=lambda scene: abs(len(scene.turns) - index))
                heard = tuple(
                    turn for turn in whole.turns[:index] if turn.startswith(match[1]) or not _ASIDE.search(turn)
                )
                pools[stage].append(Context(heard, match[1], whole.task, priorities, match[2], stage, nearest))
    drawn = []
    used = Counter[str]()
    for stage in islice(cycle(STAGES), count):
        if not (pool := pools[stage]):
            raise InputError(
                f"The test conversations have too few {stage} turns for {count} contexts. Lower {setting('count')}."
            )
        rng.shuffle(pool)
        drawn.append(pool.pop(min(range(len(pool)), key=lambda index: used[pool[index].conversation])))
        used[drawn[-1].conversation] += 1
    return drawn


def usual_questions(scenes: Sequence[Scene]) -> dict[str, str]:
    """Return the commonest way of asking after each mental state, with <partner> and <speaker> in place of the names.

    An export holds these, so a wording that only one conversation has is left out: it is that conversation's text.
    """
    counts = defaultdict[str, Counter[str]](Counter)
    conversations = defaultdict[str, set[str]](set)
    for scene in scenes:
        names = {match[1] for turn in scene.turns if (match := _TURN.match(turn))} | set(NAMES)
        pattern = re.compile(rf"\b(?:{'|'.join(map(re.escape, names))})\b")
        for question in scene.questions:
            if question.kind in MIND and (first := pattern.search(question.text)):
                text = question.text.replace(first[0], "<partner>")
                wording = pattern.sub("<speaker>", text)
                counts[str(question.kind)][wording] += 1
                conversations[wording].add(scene.conversation)
    commonest = {kind: counts[kind].most_common(1)[0][0] for kind in MIND if kind in counts}
    return {kind: wording for kind, wording in commonest.items() if len(conversations[wording]) > 1}


def offer_choices(scenes: Sequence[Scene], training: Sequence[Scene], most: int) -> list[Scene]:
    """Give each open question its commonest training answers to choose from, so that an untuned model can answer too.

    They do not depend on the right answer, which may be missing among them.
    """
    answers = defaultdict[str, Counter[str]](Counter)
    for training_question in (question for scene in training for question in scene.questions):
        answers[training_question.text][training_question.answer or ""] += 1

    def close(question: Question) -> Question:
        return replace(
            question, choices=question.choices or tuple(sorted(dict(answers[question.text].most_common(most))))
        )

    return [replace(scene, questions=tuple(map(close, scene.questions))) for scene in scenes]


def split_turns(typed: str) -> tuple[str, ...]:
    """Split typed text into turns, which stand one to a line or between bars.

    A bar that is not followed by a speaker's name stays text.
    """
    return tuple(turn.strip() for turn in re.split(r"\n|\|(?=[^|:\n]{1,40}:)", typed) if turn.strip())
