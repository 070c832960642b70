"""The controls that are fitted on the training questions, and need no model."""

from collections.abc import Hashable, Sequence

from datamodules.tom import Question, Scene
from datamodules.tom.questions import Roles
from modules.evaluation import guess_by_majority, guess_from_words

Asked = tuple[Scene, Question]


def guess_with_controls(asked: Sequence[Asked], training: Sequence[Scene]) -> list[dict[str, str]]:
    """Return each question's answers, by the name of the control that gives them."""
    known = [(scene, question) for scene in training for question in scene.questions if question.answer]
    guesses: list[dict[str, str]] = [{} for _ in asked]
    for name, answers in _majorities(asked, known).items() if known else ():
        for controls, answer in zip(guesses, answers, strict=True):
            controls[name] = answer
    for tier in {question.tier for _, question in asked}:
        places = [place for place, each in enumerate(asked) if _tests_belief(each, tier)]
        fitted = [each for each in known if _tests_belief(each, tier)]
        if places and len({question.false_belief for _, question in fitted}) > 1:
            for place, answer in zip(places, _from_words([asked[place] for place in places], fitted), strict=True):
                guesses[place]["words"] = answer
    return guesses


def _majorities(asked: Sequence[Asked], known: Sequence[Asked]) -> dict[str, list[str]]:
    """Return the commonest training answers: to the same question, or else to that question about other people."""
    entries: list[tuple[Sequence[Hashable], str]] = []
    for scene, question in known:
        roles = Roles.of(scene, question)
        answer = str(question.answer)
        entries.append((_text_keys(scene, question.text), answer))
        entries.append(
            ([*_text_keys(scene, roles.mask(question.text), "masked"), *_wide_keys(question)], roles.mask(answer))
        )

    all_roles = [Roles.of(scene, question) for scene, question in asked]
    guesses = {}
    for name, first in (("majority", 1), ("majority_at_turn", 0)):
        queries = [
            (
                [
                    *_text_keys(scene, question.text)[first:],
                    *_text_keys(scene, roles.mask(question.text), "masked")[first:],
                    *_wide_keys(question),
                ],
                [*question.choices, *map(roles.mask, question.choices)],
            )
            for (scene, question), roles in zip(asked, all_roles, strict=True)
        ]
        answers = guess_by_majority(entries, queries)
        guesses[name] = [roles.unmask(answer) for roles, answer in zip(all_roles, answers, strict=True)]
    return guesses


def _text_keys(scene: Scene, text: str, wording: str = "as asked") -> list[Hashable]:
    return [(wording, len(scene.turns), text), (wording, text)]


def _wide_keys(question: Question) -> list[Hashable]:
    return [("kind", question.kind), "any"]


def _tests_belief(asked: Asked, tier: str) -> bool:
    return asked[1].false_belief is not None and asked[1].tier == tier


def _from_words(asked: Sequence[Asked], known: Sequence[Asked]) -> list[str]:
    """Guess from word counts whether each belief is false. Where that is right, the control is given the answer."""
    examples = [(scene.dialogue + question.text, str(question.false_belief)) for scene, question in known]
    verdicts = guess_from_words(examples, [(scene.dialogue + question.text, ()) for scene, question in asked])
    return [
        str(question.answer)
        if verdict == str(question.false_belief)
        else next((choice for choice in question.choices if choice != question.answer), "")
        for (_, question), verdict in zip(asked, verdicts, strict=True)
    ]
