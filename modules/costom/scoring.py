"""Accuracy by tier, kind and agent, and on pairs of twins, each beside its controls."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import permutations
from statistics import fmean

from datamodules.tom import Question, Scene
from datamodules.tom.scene import distinct_scenes, find_twins
from modules.costom.controls import guess_with_controls
from modules.evaluation import SCORE, Accuracy, mean_with_interval, measure_accuracy

_TIE = 1e-4  # nats. A batch's layout moves a log-probability by less


@dataclass
class Answered:
    """A question with the bridge's answer to it, and each control's."""

    scene: Scene
    question: Question
    answer: str
    unfinished: bool = False  # generation reached its limit before the answer ended; that is never right
    controls: dict[str, str] = field(default_factory=dict)  # each control's answer
    log_probs: tuple[float, ...] = ()  # of each choice


Item = tuple[Answered, ...]  # what is counted: one question, or two that must both be right


@dataclass(frozen=True)
class Score:
    """The accuracy on some questions or pairs, beside its controls."""

    accuracy: Accuracy
    controls: dict[str, Accuracy]  # each on those of the questions that it answered
    chance: float | None  # of a uniform guess, if every question has choices
    unfinished: int
    shift: dict[str, float]  # for pairs, `shift` with its interval


@dataclass(frozen=True)
class Scorecard:
    """A split's answers and their scores.

    `scores` are named "" for all main questions, and "belief", "belief/agent_1", "false_belief" or "belief_pairs" for a
    part. Those of another tier begin with its name, as in "next_turn" and "next_turn/offer".
    """

    answers: list[Answered]
    scores: dict[str, Score]

    @property
    def scenes(self) -> list[Scene]:
        return distinct_scenes(answer.scene for answer in self.answers)

    def results(self, split: str) -> dict[str, float]:
        results: dict[str, float] = {}
        for name, score in self.scores.items():
            count = score.accuracy.n
            metrics = score.accuracy.results("accuracy") | {"n": count} | score.shift
            metrics |= {f"control/{control}": accuracy.value for control, accuracy in score.controls.items()}
            metrics |= {
                f"control/{control}_n": scored.n for control, scored in score.controls.items() if scored.n < count
            }
            metrics |= {"unfinished": score.unfinished / count} if score.chance is None else {"chance": score.chance}
            results |= {_path(split, name, key): value for key, value in metrics.items()}
        return results


def score_answers(answers: list[Answered], training: Sequence[Scene]) -> Scorecard:
    """Add the controls that are fitted on `training` to each answer, and score every part."""
    asked = [(answer.scene, answer.question) for answer in answers]
    for answer, guesses in zip(answers, guess_with_controls(asked, training), strict=True):
        answer.controls |= guesses
    parts = defaultdict[tuple[str, int, str], list[Item]](list)  # by tier, place in a listing, and name
    for answer in answers:
        question = answer.question
        kinds = ["", *filter(None, [question.kind, question.agent and f"{question.kind or 'all'}/{question.agent}"])]
        for name in kinds:
            parts[_tier(question), 0, name].append((answer,))
        if question.false_belief is not None:
            parts[_tier(question), 1, "false_belief" if question.false_belief else "true_belief"].append((answer,))
    for first, second in find_twins(asked):
        question = answers[first].question
        parts[_tier(question), 2, f"{question.pair}_pairs"].append((answers[first], answers[second]))
    for two_answers in _find_two_beliefs(answers):
        parts["", 3, "two_beliefs"].append(two_answers)
    return Scorecard(
        answers, {_path(tier, name): _score(parts[tier, rank, name]) for tier, rank, name in sorted(parts)}
    )


def _find_two_beliefs(answers: list[Answered]) -> Iterator[Item]:
    """Yield each false belief with another agent's belief in the same scene.

    Leaving out a claim that someone missed wins a pair of twins. Only keeping track of who missed it wins this.
    """
    by_scene = defaultdict(list)
    for answer in answers:
        if answer.question.tier == "main" and answer.question.kind == "belief" and answer.question.agent:
            by_scene[answer.scene.conversation, answer.scene.turns].append(answer)
    for beliefs in by_scene.values():
        for mistaken, informed in permutations(beliefs, 2):
            first, second = mistaken.question, informed.question
            if first.false_belief and not second.false_belief and first.agent != second.agent:
                yield mistaken, informed


def _tier(question: Question) -> str:
    return "" if question.tier == "main" else question.tier


def _path(*names: str) -> str:
    return "/".join(filter(None, names))


def _score(items: list[Item]) -> Score:
    def accuracy(counted: list[Item], control: str | None = None) -> Accuracy:
        correct = [
            all((answer.controls[control] if control else answer.answer) == answer.question.answer for answer in item)
            for item in counted
        ]
        return measure_accuracy(correct, [item[0].scene.conversation for item in counted])

    controls = {}
    for name in dict.fromkeys(name for item in items for name in item[0].controls):
        answered = [item for item in items if all(name in answer.controls for answer in item)]
        # The others leave out whole conversations at random, but the words' control leaves out kinds of question.
        if name != "words" or len(answered) == len(items):
            controls[name] = accuracy(answered, name)
    outcomes = [math.prod(len(answer.question.choices) for answer in item) for item in items]
    shifts = [_shift(*item) if len(item) == 2 else None for item in items]
    return Score(
        accuracy=accuracy(items),
        controls=controls,
        chance=fmean(1 / count for count in outcomes) if all(outcomes) else None,
        unfinished=sum(any(answer.unfinished for answer in item) for item in items),
        shift=mean_with_interval("shift", shifts, [item[0].scene.conversation for item in items], SCORE),
    )


def _shift(first: Answered, second: Answered) -> float | None:
    """Return 1 if the odds between the twins' two answers move the right way between them, and 0.5 for a tie."""
    total = 0.0
    for answer, other in ((first, second), (second, first)):
        log_probs = dict(zip(answer.question.choices, answer.log_probs, strict=False))
        if not {answer.question.answer, other.question.answer} <= log_probs.keys():
            return None
        total += log_probs[str(answer.question.answer)] - log_probs[str(other.question.answer)]
    return 0.5 if abs(total) < _TIE else float(total > 0)
