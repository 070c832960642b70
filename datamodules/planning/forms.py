"""A PDDL file as nested lists of lower-case words, each list with its line."""

import re
from collections.abc import Iterable
from functools import cache
from itertools import accumulate
from typing import Any

from lark import Lark, Token, Transformer, UnexpectedInput

from datamodules.errors import InputError, setting

_GRAMMAR = r"""
start: form+
form: OPEN (WORD | form)* ")"
OPEN: "("
WORD: /-?[0-9][^\s()?]*|\??[^\s()?-][^\s()?]*|-/
%ignore /\s+/
"""
_UNSUPPORTED = {
    "uncertain effects": "oneof probabilistic",
    "numbers other than action costs": "increase decrease assign scale-up scale-down < <= > >= + - * / :metric",
    "derived predicates": ":derived :axiom",
    "time": ":durative-action :process :event",
    "constraints or preferences": ":constraints preference",
}
_SHOWN = 60  # characters of a form in a message


class Form(list[Any]):
    """What stands between two brackets: words and further forms."""

    def __init__(self, items: Iterable[Any], line: int = 0) -> None:
        super().__init__(items)
        self.line = line

    def __str__(self) -> str:
        return f"({' '.join(map(str, self))})"

    @property
    def head(self) -> str:
        """The first word, or nothing if it begins otherwise."""
        return self[0] if self and isinstance(self[0], str) else ""

    def fault(self, cause: str) -> "Fault":
        return Fault(f"line {self.line}: {cause}")

    def unsupported(self, feature: str, word: str | None = None) -> "Fault":
        return self.fault(f"`{word or self.head}` needs {feature}, which glassfit does not support")

    def unreadable(self, cause: str | None = None) -> "Fault":
        """Return the fault of a form that does not belong where it stands. It names any feature that is missing."""
        for feature, words in _UNSUPPORTED.items():
            if self.head in words.split():
                return self.unsupported(feature)
        text = str(self)
        shown = text if len(text) <= _SHOWN else f"{text[:_SHOWN]}…"
        return self.fault(f"{shown} {cause}" if cause else f"not valid PDDL here: {shown}")


class Fault(InputError):
    """A fault at some line of a PDDL file, whose name the message still lacks."""


def read_forms(text: str, max_nesting: int) -> list[Form]:
    """Return a file's outermost forms, without its comments."""
    text = re.sub(r";[^\r\n]*", "", text.lower())
    depths = accumulate(1 if bracket == "(" else -1 for bracket in re.findall("[()]", text))
    if max(depths, default=0) > max_nesting:
        raise Fault(f"brackets nest deeper than {max_nesting}. Raise {setting('data.max_nesting')}")
    try:
        return list(_parser().parse(text).children)  # type: ignore[arg-type]
    except UnexpectedInput as error:
        unexpected = str(getattr(error, "token", None) or getattr(error, "char", "")) or "the end of the file"
        raise Fault(f"line {error.line}: not valid PDDL here: {unexpected}") from error


class _IntoForms(Transformer[Token, Form]):
    def form(self, items: list[Any]) -> Form:
        bracket, *inside = items
        return Form((item.value if isinstance(item, Token) else item for item in inside), bracket.line)


@cache
def _parser() -> Lark:
    return Lark(_GRAMMAR, parser="lalr", transformer=_IntoForms())
