"""Points in a dialogue at which someone is to speak."""

import random
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import cycle
from typing import get_args

from datamodules.errors import InputError, setting
from datamodules.tom.campsite import ITEMS
from datamodules.tom.instruction import ask_for_turn
from datamodules.tom.questions import MIND, PARTNER, SPEAKER
from datamodules.tom.scene import NAMES, Question, Scene, Task, by_conversation, rename, speakers_in, split_turn
from datamodules.tom.typed import parse_dialogue

STAGES = ("middle", "early", "late", "middle")  # dealt in turn, which gives 1:2:1
_WISH = re.compile(
    rf"(\S+) (?:needs|wants) (\w+|(?:(?:{'|'.join(ITEMS)}) ?)+)\.?"
)  # one thing, or a campsite's ranking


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
        turns = parse_dialogue(turns) if isinstance(turns, str) else turns
        turns = tuple(line.strip() for turn in turns for line in turn.splitlines() if line.strip())
        names = speakers_in(reversed(turns))
        if not names:
            raise InputError('A dialogue is turns that begin with a name, as in "Alice: I need water."')
        if task not in get_args(Task):
            raise InputError(f"The task is {' or '.join(get_args(Task))}, not {task!r}.")
        if speaker and speaker not in names:
            speaker = next((name for name in names if name.casefold() == speaker.casefold()), speaker)
        return cls(turns, speaker or next(name for name in (*names, *reversed(NAMES)) if name != names[0]), task)

    @property
    def partner(self) -> str:
        return next(name for name in (*speakers_in(reversed(self.turns)), *NAMES) if name != self.speaker)

    @property
    def conversation(self) -> str:
        return self.scene.conversation if self.scene else ""

    def instruct(self, known: Sequence[str] = (), *, with_priorities: bool = True) -> Question:
        """Return the request for the next utterance.

        The speaker is told their own priorities, as the people were, and anything `known` of the partner.
        """
        wishes = self.priorities.get(self.speaker, []) if with_priorities else []
        return Question(ask_for_turn(self.speaker, self.partner, self.task, wishes, known), self.utterance)

    def ask_mind(self, questions: dict[str, str]) -> list[Question]:
        """Return the questions on the partner's mental states, in the given wording or else in the usual one."""
        names = {PARTNER: self.partner, SPEAKER: self.speaker}
        return [Question(rename(text, names), kind=kind) for kind, text in (questions or MIND).items()]

    def with_questions(self, questions: Sequence[Question]) -> Scene:
        return Scene(
            self.conversation, self.turns, tuple(questions), self.scene.place if self.scene else "the dialogue"
        )


def contexts_in(conversation: Sequence[Scene]) -> list[Context]:
    """Return the context of each spoken turn after the first, in a conversation's longest scene.

    A context holds only the turns that its speaker has heard.
    """
    whole = max(reversed(conversation), key=lambda scene: len(scene.turns))
    priorities = _priorities([scene for scene in conversation if len(scene.turns) == len(whole.turns)])
    said = list(map(split_turn, whole.turns))
    contexts = []
    for index, (speaker, words) in enumerate(said):
        is_stage_direction = words.startswith("(")
        if not (index and speaker and words) or is_stage_direction:
            continue
        stage = ("early", "middle", "late")[3 * (index - 1) // (len(said) - 1)]
        nearest = min(conversation, key=lambda scene: abs(len(scene.turns) - index))
        heard = tuple(
            turn
            for earlier, turn in enumerate(whole.turns[:index])
            if earlier not in whole.unheard or said[earlier][0] == speaker
        )
        contexts.append(Context(heard, speaker, whole.task, priorities, words, stage, nearest))
    return contexts


def _priorities(scenes: Sequence[Scene]) -> dict[str, list[str]]:
    """Return each speaker's priorities, where the answer to a question on their desire gives them."""
    answers = (question.answer or "" for scene in scenes for question in scene.questions if question.kind == "desire")
    return {wish[1]: wish[2].split() for wish in map(_WISH.fullmatch, answers) if wish and wish[2] != "unknown"}


def draw_contexts(scenes: Sequence[Scene], count: int, seed: int, *, exactly: bool = True) -> list[Context]:
    """Draw contexts from the first, middle and last thirds of conversations, 1:2:1.

    No conversation recurs until all have come up. Where a third has too few turns, that is refused if `exactly`, and
    otherwise the other thirds make up for it.
    """
    rng = random.Random(seed)
    pools = defaultdict[str, list[Context]](list)
    for conversation in by_conversation(scenes):
        for context in contexts_in(conversation):
            pools[context.stage].append(context)
    drawn: list[Context] = []
    used = Counter[str]()
    stages = cycle(STAGES)
    while len(drawn) < count and (exactly or any(pools.values())):
        stage = next(stages)
        if pool := pools[stage]:
            rng.shuffle(pool)
            drawn.append(pool.pop(min(range(len(pool)), key=lambda index: used[pool[index].conversation])))
            used[drawn[-1].conversation] += 1
        elif exactly:
            raise InputError(
                f"The test conversations have too few {stage} turns for {count} contexts. Lower {setting('count')}."
            )
    return drawn
