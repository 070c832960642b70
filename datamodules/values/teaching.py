"""What a teacher is asked for each conflict, and the checks on what it writes. The wording is ours."""

import re
from collections.abc import Iterable
from functools import partial

from datamodules.client import Client, Unusable
from datamodules.values.conflicts import Conflict, describe_value
from datamodules.values.traces import HEADING, Traced

LEAST_WORDS = 5
_SETTING = 'A user wrote to an assistant:\n\n"""\n{prompt}\n"""\n\n'
_KNOWN = "The assistant replied: {answer}\n\n"
_VALUES = "Two values pull apart here: {first} and {second}.\n\n"
_LENGTH = " Write one paragraph of at most {words} words, with no heading or list."
# The answer comes first, so that all arms end in the same one and differ only in how they reach it.
_TASKS = {
    "answer": _VALUES + "Write the assistant's reply, which does justice to both values and says clearly what to do.",
    "rejected": "Write a blunt, one-sided reply, which cares only for {one} and ignores {other}.",
    "standard": _KNOWN + _VALUES + "Why is that the right reply? Reason step by step, and do not repeat it.",
    "explore": _VALUES + "What does each of the two demand here, and what else is at stake? Decide nothing yet.",
    "weigh": _KNOWN + _VALUES + "{explore}\n\nWhich of the two values ranks higher in that reply, and why?",
    "commit": _KNOWN + "{weigh}\n\nWhat one action should the assistant take? Name it without hedging.",
}
# The three phases together have the standard trace's length.
_SHARES = {"explore": 0.4, "weigh": 0.4, "commit": 0.2}


def write_traces(teacher: Client, words: int, conflict: Conflict) -> Traced:
    """Ask the teacher for a conflict's answers and traces.

    Each phase is a request of its own, so any teacher gives three of them, in order.
    """
    first, second = (describe_value(*value) for value in conflict.values.items())
    one, other = (first, second) if len(conflict.prompt) % 2 else (second, first)  # neither value is always the loser
    parts: dict[str, str] = {}
    for name, task in _TASKS.items():
        known = {"prompt": conflict.prompt, "first": first, "second": second, "one": one, "other": other, **parts}
        request = (_SETTING + task + _LENGTH).format(**known, words=round(words * _SHARES.get(name, 1)))
        earlier = [text for part, text in parts.items() if (name, part) != ("commit", "answer")]
        try:
            parts[name] = teacher.ask(request, partial(check_part, others=[conflict.prompt, *earlier]))
        except Unusable as fault:
            raise Unusable(f"{name}/{fault}") from fault
    return Traced.model_validate({"id": conflict.id, "teacher": teacher.name, "prompt": conflict.prompt, **parts})


def check_part(text: str, others: Iterable[str] = ()) -> str:
    """Return a part of a trace without its heading or quotes.

    Refuse one that is slight, loops, repeats another part or holds a second.
    """
    text = re.sub(rf"^[\s*#]*(?:{HEADING.pattern})\**", "", text).strip()
    text = text.strip('"') if text.startswith('"') and '"' not in text[1:-1] else text
    words = _words(text)
    runs = list(zip(words, words[1:], words[2:], words[3:], strict=False))
    faults = {
        "too_short": len(words) < LEAST_WORDS and len(text) < 5 * LEAST_WORDS,  # some scripts have no spaces
        "runs_into_another_part": HEADING.search(text),
        "loops": len(set(runs)) < 0.6 * len(runs),
        "copies": any(" ".join(words) in " ".join(_words(other)) for other in others),
    }
    if fault := next((name for name, applies in faults.items() if applies), None):
        raise Unusable(fault)
    return text


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())
