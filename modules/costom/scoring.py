"""Accuracy by kind and agent, each beside its controls on the same questions."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from datamodules.tom import Question, Scene
from modules.evaluation import Accuracy, guess_by_majority, guess_from_words, measure_accuracy


@dataclass
class Answered:
    """A question with the bridge's answer to it, and each control's."""

    scene: Scene
    question: Question
    answer: str
    unfinished: bool = False  # generation reached its limit before the answer ended; that is never right
    controls: dict[str, str] = field(default_factory=dict)  # each control's answer


@dataclass(frozen=True)
class Score:
    """The accuracy on some questions, beside its controls."""

    accuracy: Accuracy
    controls: dict[str, Accuracy]
    chance: float | None  # of a uniform guess, if every question has choices
    unfinished: int


@dataclass(frozen=True)
class Scorecard:
    """A split's answers and their scores.

    `scores` are named "" for all questions, and "belief", "belief/agent_1" or "false_belief" for a part.
    """

    answers: list[Answered]
    scores: dict[str, Score]

    def results(self, split: str) -> dict[str, float]:
        results: dict[str, float] = {}
        for name, score in self.scores.items():
            count = score.accuracy.n
            metrics = score.accuracy.results("accuracy") | {"n": count}
            metrics |= {f"control/{control}": accuracy.value for control, accuracy in score.controls.items()}
            metrics |= {"unfinished": score.unfinished / count} if score.chance is None else {"chance": score.chance}
            results |= {"/".join(filter(None, [split, name, key])): value for key, value in metrics.items()}
        return results


def score_answers(answers: list[Answered], training: Sequence[Scene]) -> Scorecard:
    """Add the controls that are fitted on `training` to each answer, and score every part."""
    _add_fitted_controls(answers, training)
    parts = defaultdict(list)
    for answer in answers:
        kind = answer.question.kind
        agent = answer.question.agent
        false_belief = answer.question.false_belief
        names = ["", *filter(None, [kind, agent and f"{kind or 'all'}/{agent}"])]
        if false_belief is not None:
            names.append("false_belief" if false_belief else "true_belief")
        for name in names:
            parts[name].append(answer)
    return Scorecard(answers, {name: _score(parts[name]) for name in sorted(parts, key=_listing_order)})


def _listing_order(name: str) -> tuple[bool, str]:
    return name in {"false_belief", "true_belief"}, name


def _add_fitted_controls(answers: list[Answered], training: Sequence[Scene]) -> None:
    def keys(scene: Scene, question: Question) -> list[Hashable]:
        return [(len(scene.turns), question.text), ("text", question.text), ("kind", question.kind), "any"]

    known = [
        (scene, question, question.answer) for scene in training for question in scene.questions if question.answer
    ]
    for name, first in (("majority", 1), ("majority_at_turn", 0)) if known else ():
        asked = [(keys(answer.scene, answer.question)[first:], answer.question.choices) for answer in answers]
        guesses = guess_by_majority([(keys(scene, question), answer) for scene, question, answer in known], asked)
        for answered, guess in zip(answers, guesses, strict=True):
            answered.controls[name] = guess

    # Fitted on false beliefs alone, the classifier has its best chance of finding words that give them away.
    words = [(scene.dialogue + question.text, answer) for scene, question, answer in known if question.false_belief]
    misled = [answer for answer in answers if answer.question.false_belief]
    if misled and len({answer for _, answer in words}) > 1:
        texts = [
            (misled_answer.scene.dialogue + misled_answer.question.text, misled_answer.question.choices)
            for misled_answer in misled
        ]
        for answered, guess in zip(misled, guess_from_words(words, texts), strict=True):
            answered.controls["words"] = guess


def _score(answers: list[Answered]) -> Score:
    def accuracy(given: list[str]) -> Accuracy:
        correct = [text == answer.question.answer for text, answer in zip(given, answers, strict=True)]
        return measure_accuracy(correct, [answer.scene.conversation for answer in answers])

    shared = [name for name in answers[0].controls if all(name in answer.controls for answer in answers)]
    choices = [len(answer.question.choices) for answer in answers]
    return Score(
        accuracy=accuracy([answer.answer for answer in answers]),
        controls={name: accuracy([answer.controls[name] for answer in answers]) for name in shared},
        chance=fmean(1 / count for count in choices) if all(choices) else None,
        unfinished=sum(answer.unfinished for answer in answers),
    )
