"""Guesses that need no language model."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline


def guess_by_majority(
    known: Sequence[tuple[Sequence[Hashable], str]], asked: Sequence[tuple[Sequence[Hashable], Sequence[str]]]
) -> list[str]:
    """The commonest known answer to each question, among its choices if it has any.

    Args:
        known: Each training question's keys, from the narrowest (its text) to the widest, and its answer.
        asked: Each new question's keys and choices. A wider key serves only if the narrower ones offer no answer.
    """
    answers: dict[Hashable, Counter[str]] = defaultdict(Counter)
    for keys, answer in known:
        for key in keys:
            answers[key][answer] += 1

    def guess(keys: Sequence[Hashable], choices: Sequence[str]) -> str:
        ranked = (answer for key in keys for answer, _ in answers[key].most_common())
        return next((answer for answer in ranked if not choices or answer in choices), choices[0] if choices else "")

    return [guess(*question) for question in asked]


def guess_from_words(known: Sequence[tuple[str, str]], asked: Sequence[tuple[str, Sequence[str]]]) -> list[str]:
    """Logistic regression on word counts, fitted on (text, answer) pairs, picking among each new text's choices."""
    texts, answers = zip(*known, strict=True)
    model = make_pipeline(CountVectorizer(token_pattern=r"\w+|[^\w\s]"), LogisticRegression(max_iter=10_000)).fit(
        texts, answers
    )
    guesses = []
    for row, (_, choices) in zip(model.predict_proba([text for text, _ in asked]), asked, strict=True):
        chances = dict(zip(model.classes_, row, strict=True))
        guesses.append(str(max(choices or chances, key=lambda choice: chances.get(choice, 0.0))))
    return guesses
