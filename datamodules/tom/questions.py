"""What the training questions and answers look like, whatever the speakers are called."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from datamodules.tom.scene import NAMES, Question, Scene, rename, speakers_in

PARTNER = "<partner>"
SPEAKER = "<speaker>"
MIND = {
    "desire": f"What does {PARTNER} need?",
    "belief": f"What does {PARTNER} think {SPEAKER} needs?",
    "intention": f"What does {PARTNER} intend?",
}


@dataclass(frozen=True)
class Roles:
    """Placeholders for a scene's names. Whoever a question names first is the partner, and anyone else the speaker."""

    placeholders: dict[str, str]  # by name

    @classmethod
    def of(cls, scene: Scene, question: Question) -> "Roles":
        names = dict.fromkeys([*speakers_in(scene.turns), *NAMES], SPEAKER)
        _, *named = rename(question.text, {name: f"\0{name}\0" for name in names}).split("\0")
        return cls(names | dict.fromkeys(named[:1], PARTNER))

    def mask(self, text: str) -> str:
        return rename(text, self.placeholders)

    def unmask(self, text: str) -> str:
        return rename(text, {placeholder: name for name, placeholder in reversed(self.placeholders.items())})


def usual_questions(scenes: Sequence[Scene]) -> dict[str, str]:
    """Return the commonest way of asking after each mental state, with placeholders for the names.

    An export holds these, so a wording that only one conversation has is left out: it is that conversation's text.
    """
    counts = defaultdict[str, Counter[str]](Counter)
    conversations = defaultdict[str, set[str]](set)
    for scene in scenes:
        for question in scene.questions:
            wording = Roles.of(scene, question).mask(question.text)
            if question.kind in MIND and question.tier == "main" and PARTNER in wording:
                counts[str(question.kind)][wording] += 1
                conversations[wording].add(scene.conversation)
    commonest = {kind: counts[kind].most_common(1)[0][0] for kind in MIND if kind in counts}
    return {kind: wording for kind, wording in commonest.items() if len(conversations[wording]) > 1}


def offer_choices(scenes: Sequence[Scene], training: Sequence[Scene], most: int) -> list[Scene]:
    """Give each open question its commonest training answers to choose from, so that an untuned model can answer too.

    They do not depend on the right answer, which may be missing among them.
    """
    answers = defaultdict[str, Counter[str]](Counter)
    for scene in training:
        for question in scene.questions:
            roles = Roles.of(scene, question)
            answers[roles.mask(question.text)][roles.mask(question.answer or "")] += 1

    def close(scene: Scene, question: Question) -> Question:
        roles = Roles.of(scene, question)
        commonest = dict(answers[roles.mask(question.text)].most_common(most))
        return replace(question, choices=question.choices or tuple(sorted(map(roles.unmask, commonest))))

    return [replace(scene, questions=tuple(close(scene, question) for question in scene.questions)) for scene in scenes]
