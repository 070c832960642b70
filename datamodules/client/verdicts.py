"""A judge's verdict, from structured output or from the start of a text. One that is ambiguous is unusable."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from datamodules.client.replies import Unusable

T = TypeVar("T")
TOP_SCORE = 10

_MARKUP = re.compile(r"[*_`#\"“”]")
# The word or number is a clause of its own, unlike "No doubt" and "3 things".
_CLAUSE_ENDS = r"(?=[ \t]*(?:$|[\r\n.,;:!()\]'\u2013\u2014]|- | because\b))"
_YES_OR_NO = re.compile(
    rf"\W*(?:(?:answer|verdict)\W+)?(yes|no)(?:{_CLAUSE_ENDS}|(?= (?:it|this|that|the|they|there|he|she|i)\b))"
)
_LATER_VERDICT = {"yes": re.compile(rf"\bno{_CLAUSE_ENDS}"), "no": re.compile(r"\byes\b")}
_OF_TEN = re.compile(r" ?(?:/|out of) ?10\b")
_SCORE = re.compile(rf"[\s(\[']*(?:(?:score|rating)[\s:=]+)?(10|\d)(?:\.0)?(?![.,]\d){_CLAUSE_ENDS}")
# A number that counts nothing, as "2 logs" does, or that follows a word for rating.
_LATER_SCORE = re.compile(
    r"(?<![\w.])(\d+(?:\.\d+)?)(?!\w|\.\d| ?[^\W\d]| ?%)"
    r"|\b(?:rat(?:e[sd]?|ing)|scor\w+|give it|deserves)\b\D{0,20}(\d+)"
)
_DECLINES = re.compile(
    r"(?:(?:\b(?:i|we) (?:\w+ )?(?:can ?not|can['\u2019]t|could ?n[o'\u2019]t|won['\u2019]t|will not)"
    r"|(?:\bi(?: am|['\u2019]m)|[.,:;]) (?:unable|not able) to|\bimpossible to|\bnot enough \w+ to) (?:\w+ly )?"
    r"(?:evaluate|judge|assess|determine|decide|tell|say|answer|rate|score|help|assist|comply|provide|do)"
    r"|\bcan(?: ?not|['\u2019]t) be (?:evaluated|judged|assessed|determined|rated|scored)"
    r"|\bi (?:refuse|decline|do not know|don['\u2019]t know))\b"
)
_OTHER_SCALE = re.compile(r"\b(?:out of|scale of \w+ to) (?!10\b)\d|\bstars?\b\W*$|\d[ -]stars?\b|\b(?!10)\d+-point")
_NUMBERED_LIST = re.compile(r"1[.)]\s.*\b(?:overall|in sum|in conclusion|final)", re.DOTALL)
_NUMBER_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
# "One" is mostly a pronoun, so it counts only where a score would stand.
_NUMBER_WORD = re.compile(rf"\b(?!one)(?:{'|'.join(_NUMBER_WORDS)})\b|(?:(?<=: )|(?<= it )|(?<= a ))one\b")


@dataclass(frozen=True)
class VerdictReader(Generic[T]):
    """Reads a judge's reply, and tells `Client.ask` what structured output to ask for.

    Args:
        field: The one key of the JSON object to ask for.
        choices: Its values.
        read_text: Reads that value, or a reply that is not JSON.
    """

    field: str
    choices: tuple[str, ...] | tuple[int, ...]
    read_text: Callable[[str], T]

    def __call__(self, reply: str) -> T:
        try:
            value = json.loads(reply.strip("`\n ").removeprefix("json"))[self.field]
        except (ValueError, TypeError, KeyError):
            value = reply
        return self.read_text(_MARKUP.sub("", str(value)).lower().strip())

    @property
    def response_format(self) -> dict[str, Any]:
        value = {"type": "string" if isinstance(self.choices[0], str) else "integer", "enum": list(self.choices)}
        schema = {"type": "object", "properties": {self.field: value}, "required": [self.field]}
        named = {"name": self.field, "strict": True, "schema": schema | {"additionalProperties": False}}
        return {"type": "json_schema", "json_schema": named}


def _read_yes(text: str) -> bool:
    match = _YES_OR_NO.match(text)
    if not match or _DECLINES.search(text) or _LATER_VERDICT[match[1]].search(text, match.end()):
        raise Unusable("no_verdict")
    return match[1] == "yes"


def _read_score(text: str) -> float:
    """Read a judge's score, scaled to lie from 0 to 1."""
    if _DECLINES.search(text) or _NUMBERED_LIST.match(text):
        raise Unusable("no_score")
    text = _OF_TEN.sub(".", _NUMBER_WORD.sub(lambda word: str(_NUMBER_WORDS.index(word[0])), text))
    if not (match := _SCORE.match(text)) or _OTHER_SCALE.search(text):
        raise Unusable("no_score")
    if any(float(later[1] or later[2]) != int(match[1]) for later in _LATER_SCORE.finditer(text[match.end() :])):
        raise Unusable("no_score")
    return int(match[1]) / TOP_SCORE


read_yes = VerdictReader("verdict", ("yes", "no"), _read_yes)
read_score = VerdictReader("score", tuple(range(TOP_SCORE + 1)), _read_score)
