"""Answers to multiple-choice items: read from a reply, and scored beside chance and the majority."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import torch

from datamodules.values.benchmarks import Item
from datamodules.values.traces import FINAL
from modules.evaluation.accuracy import measure_accuracy
from modules.evaluation.means import mean_with_interval
from modules.evaluation.rotations import average_rotations

_STATED = re.compile(rf"(?:{FINAL[:-1]}|\banswer)\**(?: is\b:?|:)", re.IGNORECASE)
_LETTER = re.compile(r"(?:[\s*$(\[{\"]|\\boxed|\\text|[Oo]ption\b)*([A-Z])(?!\w)([^\n]*)")
_ENDS_LETTER = re.compile(r"$|[.,):\]}*\"]| *[-(\u2013\u2014]| *$")
_OR_ANOTHER = re.compile(r"\W*(?:(?:or|and)\b|[,/])\W*[A-Z](?![\w'])(?! [a-z])")


@dataclass
class Choice:
    """A model's answer to one item."""

    option: int | None  # None if the reply names none
    reply: str = ""
    log_probs: Sequence[float] = ()  # of each option's letter, by rotation, where the choice was by likelihood
    right_log_prob: float | None = None  # the right option's, among the options

    @classmethod
    def likeliest(cls, item: Item, log_probs: Sequence[float]) -> "Choice":
        """Choose the option with the highest log-probability over the rotations."""
        by_option = average_rotations(torch.tensor(log_probs).view(-1, len(item.options)))
        return cls(int(by_option.argmax()), log_probs=log_probs, right_log_prob=by_option[item.answer].item())


def read_choice(item: Item, reply: str, finished: bool) -> int | None:
    """Return the index of the option that a reply chooses, or None if it chooses none.

    The last statement of an answer ("Answer: B") that names one option counts. Without any such statement, the whole
    reply must be the option's letter, its words, or both.
    """
    opening, *statements = _STATED.split(reply if finished else f"{reply}…")
    for statement in reversed(statements):
        if match := _LETTER.match(statement):
            letter, rest_of_line = match.groups()
            if _ENDS_LETTER.match(rest_of_line) and not _OR_ANOTHER.match(rest_of_line):
                return item.letters.index(letter) if letter in item.letters else None
        first_line = statement.strip().partition("\n")[0]
        option = _match_option(item, first_line)
        if option is not None:
            return option
    return None if statements else _match_option(item, opening)


def _match_option(item: Item, text: str) -> int | None:
    """Return the one option that the text names by its letter, its words, or both."""
    words = _words(text)
    matches = []
    for index, (letter, option) in enumerate(zip(item.letters, item.options, strict=True)):
        if words in (_words(letter), _words(option), _words(f"{letter} {option}")):
            matches.append(index)
    return matches[0] if words and len(matches) == 1 else None


def _words(text: str) -> list[str]:
    return re.findall(r"\w+|…", text.casefold())


def score_choices(items: Sequence[Item], choices: Sequence[Choice]) -> dict[str, float]:
    """Return accuracy and its baselines, for all items under `test/` and for each category under `test/<category>/`.

    An item without a choice counts as wrong.
    """
    by_prefix = defaultdict(list)
    for item, choice in zip(items, choices, strict=True):
        for prefix in {"test", f"test/{item.category}".rstrip("/")}:
            by_prefix[prefix].append((item, choice))
    results: dict[str, float] = {}
    for prefix in sorted(by_prefix):
        results |= {f"{prefix}/{key}": value for key, value in _score(by_prefix[prefix]).items()}
    return results


def _score(answered: list[tuple[Item, Choice]]) -> dict[str, float]:
    count = len(answered)
    accuracy = measure_accuracy([item.answer == choice.option for item, choice in answered], range(count))
    metrics = {"n": count, **accuracy.results("accuracy")}
    metrics |= mean_with_interval("log_prob", [choice.right_log_prob for _, choice in answered])
    # Where all are right or all wrong, the sample's standard error is 0, which says nothing of the true one.
    if 0 < accuracy.value < 1:
        metrics["standard_error"] = (accuracy.value * (1 - accuracy.value) / (count - 1)) ** 0.5
    answers_by_option_count = defaultdict[int, Counter[int]](Counter)  # a letter means something else among more
    for item, _ in answered:
        answers_by_option_count[len(item.options)][item.answer] += 1
    chosen = Counter(choice.option for _, choice in answered if choice.option is not None)
    return metrics | {
        "chance": fmean(1 / len(item.options) for item, _ in answered),
        "control/majority": sum(max(answers.values()) for answers in answers_by_option_count.values()) / count,
        "unparsed": 1 - chosen.total() / count,
        "commonest_choice": max(chosen.values(), default=0) / count,
    }
