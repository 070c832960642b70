"""Answers to multiple-choice items: read from a reply, and scored beside chance and the majority."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from datamodules.values.benchmarks import Item
from datamodules.values.traces import FINAL
from modules.evaluation.accuracy import measure_accuracy

_STATED = re.compile(rf"{FINAL}|\banswer is:?|\banswer:", re.IGNORECASE)
_LETTER = re.compile(r"[\s*(\[\"]*(?:[Oo]ption )?([A-Z])(?:[.):\]*\"]|,?[ \t]*(?:\n|$))")


@dataclass
class Choice:
    option: int | None  # None if the reply names none
    reply: str = ""
    log_probs: Sequence[float] = ()  # of each letter, where the choice was by likelihood

    @classmethod
    def likeliest(cls, log_probs: Sequence[float]) -> "Choice":
        return cls(log_probs.index(max(log_probs)), log_probs=log_probs)


def read_choice(item: Item, reply: str, finished: bool) -> int | None:
    """A lone letter or an option, after the last statement of an answer, or else at the start of the reply."""
    *before, stated = _STATED.split(reply)
    if not (finished or before):
        return None
    if (found := _LETTER.match(stated if finished else f"{stated}…")) and found[1] in item.letters:
        return item.letters.index(found[1])
    plain = [text.strip(' \n."*').casefold() for text in (stated, *item.options)]
    return plain.index(plain[0], 1) - 1 if finished and plain[1:].count(plain[0]) == 1 else None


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
    return {
        "n": n,
        "accuracy": share.value,
        "accuracy_low": share.low,
        "accuracy_high": share.high,
        "standard_error": (share.value * (1 - share.value) / max(1, n - 1)) ** 0.5,
        "chance": fmean(1 / len(item.options) for item, _ in answered),
        "control/majority": sum(max(counts.values()) for counts in by_size.values()) / n,
        "unparsed": 1 - given.total() / n,
        "commonest_choice": max(given.values(), default=0) / n,
    }
