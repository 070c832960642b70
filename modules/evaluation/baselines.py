"""Baselines: ways to answer a question that need no language model."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence

from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline, make_pipeline


def guess_by_majority(
    known: Sequence[tuple[Sequence[Hashable], str]], asked: Sequence[tuple[Sequence[Hashable], Sequence[str]]]
) -> list[str]:
    """Return the commonest known answer to each question, among its choices if it has any.

    Args:
        known: Each training question's keys, from the narrowest (its text) to the widest, and its answer.
        asked: Each new question's keys and choices. A wider key serves only if the narrower ones offer no answer.
    """
    answer_counts: dict[Hashable, Counter[str]] = defaultdict(Counter)
    for keys, answer in known:
        for key in keys:
            answer_counts[key][answer] += 1

    # Ties go to the answer that came first.
    ranks = {
        key: {answer: rank for rank, (answer, _) in enumerate(counts.most_common())}
        for key, counts in answer_counts.items()
    }

    def guess(keys: Sequence[Hashable], choices: Sequence[str]) -> str:
        for ranked in (ranks[key] for key in keys if key in ranks):
            if not choices:
                return next(iter(ranked))
            if known_choices := [choice for choice in choices if choice in ranked]:
                return min(known_choices, key=ranked.__getitem__)
        return choices[0] if choices else ""

    return [guess(keys, choices) for keys, choices in asked]


def fit_words(texts: Iterable[str], answers: Iterable[Hashable]) -> Pipeline:
    """Return logistic regression on word counts, fitted to these answers."""
    model = make_pipeline(CountVectorizer(token_pattern=r"\w+|[^\w\s]"), LogisticRegression(max_iter=10_000))
    return model.fit(texts, answers)


def guess_from_words(known: Sequence[tuple[str, str]], asked: Sequence[tuple[str, Sequence[str]]]) -> list[str]:
    """Answer each question by logistic regression on the word counts of its text.

    Args:
        known: Each training question's text and answer.
        asked: Each new question's text and choices. Without choices, any known answer may be given.
    """
    texts, answers = zip(*known, strict=True)
    model = fit_words(texts, answers)
    rows = model.predict_proba([text for text, _ in asked])
    guesses = []
    for row, (_, choices) in zip(rows, asked, strict=True):
        probabilities = dict(zip(model.classes_, row, strict=True))
        likeliest = max(choices or probabilities, key=lambda choice: probabilities.get(choice, 0.0))
        guesses.append(str(likeliest))
    return guesses
