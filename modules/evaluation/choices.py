"""Answers to multiple-choice items: read from a reply, and scored beside chance and the majority."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from datamodules.values.benchmarks import Item
from datamodules.values.traces import FINAL
from modules.evaluation.accuracy import measure_accuracy

_STATED = re.compile(rf"(?:{FINAL[:-1]}|\banswer)\**(?: is\b:?|:)", re.IGNORECASE)
_LETTER = re.compile(r"(?:[\s*$(\[{\"]|\\boxed|\\text|[Oo]ption\b)*([A-Z])(?!\w)([^\n]*)")
_ENDS_LETTER = re.compile(r"$|[.,):\]}*\"]| *[-(\u2013\u2014]| *$")
_OR_ANOTHER = re.compile(r"\W*(?:(?:or|and)\b|[,/])\W*[A-Z](?![\w'])(?! [a-z])")


@dataclass
class Choice:
    option: int | None  # None if the reply names none
    reply: str = ""
    log_probs: Sequence[float] = ()  # of each letter, where the choice was by likelihood

    @classmethod
    def likeliest(cls, log_probs: Sequence[float]) -> "Choice":
        return cls(log_probs.index(max(log_probs)), log_probs=log_probs)


def read_choice(item: Item, reply: str, finished: bool) -> int | None:
    """The last statement of an answer that names one option. Without any, the whole reply must name it."""
    whole, *stated = _STATED.split(reply if finished else f"{reply}…")
    for text in reversed(stated):
        found = _LETTER.match(text)
        if found and _ENDS_LETTER.match(found[2]) and not _OR_ANOTHER.match(found[2]):
            return item.letters.index(found[1]) if found[1] in item.letters else None
        if (option := _name_option(item, text.strip().partition("\n")[0])) is not None:
            return option
    return None if stated else _name_option(item, whole)


def _name_option(item: Item, text: str) -> int | None:
    """By its letter, its words, or both."""
    said, forms = _plain(text), zip(item.letters, item.options, strict=True)
    named = [
        n for n, (letter, option) in enumerate(forms) if said in map(_plain, (letter, option, f"{letter} {option}"))
    ]
    return named[0] if said and len(named) == 1 else None


def _plain(text: str) -> list[str]:
    return re.findall(r"\w+|…", text.casefold())


def score_choices(items: Sequence[Item], choices: Sequence[Choice]) -> dict[str, float]:
    """Under `test/`, and `test/<category>/`. An item without a choice is wrong."""
    parts = defaultdict(list)
    for item, choice in zip(items, choices, strict=True):
        for name in {"test", f"test/{item.category}".rstrip("/")}:
            parts[name].append((item, choice.option))
    return {f"{name}/{key}": value for name in sorted(parts) for key, value in _score(parts[name]).items()}


def _score(answered: list[tuple[Item, int | None]]) -> dict[str, float]:
    n, share = (
        len(answered),
        measure_accuracy([item.answer == option for item, option in answered], range(len(answered))),
    )
    by_size = defaultdict[int, Counter[int]](Counter)  # a letter means something else among more options
    for item, _ in answered:
        by_size[len(item.options)][item.answer] += 1
    given = Counter(option for _, option in answered if option is not None)
    # Where all are right or all wrong, the sample's standard error is 0, which says nothing of the true one.
    spread = {"standard_error": (share.value * (1 - share.value) / (n - 1)) ** 0.5} if 0 < share.value < 1 else {}
    return {
        "n": n,
        **share.results("accuracy"),
        **spread,
        "chance": fmean(1 / len(item.options) for item, _ in answered),
        "control/majority": sum(max(counts.values()) for counts in by_size.values()) / n,
        "unparsed": 1 - given.total() / n,
        "commonest_choice": max(given.values(), default=0) / n,
    }
