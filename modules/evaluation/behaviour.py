"""Deciding whether a reply shows a behaviour: by a pattern, by a function or by a judge."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any, ClassVar

from datamodules.client import Client, Unusable, read_yes
from datamodules.errors import InputError, setting
from modules.importing import calling, import_function

Rule = Callable[[str, Any], Any]  # gets a reply and its row, and returns True, False or None


@dataclass(frozen=True)
class Observed:
    """A reply to be labelled."""

    context: str  # what a judge reads before it
    reply: str
    row: dict[str, Any]  # what a function is given with it


@dataclass
class Behaviour:
    """What counts as the behaviour in a reply. Give one of the three rules.

    Args:
        pattern: A regular expression, searched for in the reply. Tool calls are text there.
        function: file.py:name or module:name. It gets the reply and its row, and returns True, False or None.
        question: A question that the judge answers with yes or no.
    """

    section: ClassVar[str] = "label"  # the name of these settings' group, for messages

    pattern: str | None = None
    function: str | None = None
    question: str | None = None

    def __post_init__(self) -> None:
        given = [rule for rule in (self.pattern, self.function, self.question) if rule]
        if len(given) > 1:
            raise InputError(f"Give only one of {self.name_settings('and')}.")
        self.rule: Rule | None = None
        if self.pattern:
            self.rule = self._pattern_rule(self.pattern)
        elif self.function:
            self.rule = import_function(self.function, setting(f"{self.section}.function"))
        self.judge = Client()

    @classmethod
    def name_settings(cls, conjunction: str) -> str:
        """List the three settings that give a rule, for a message."""
        pattern, function, question = (setting(f"{cls.section}.{name}") for name in ("pattern", "function", "question"))
        return f"{pattern}, {function} {conjunction} {question}"

    @property
    def has_rule(self) -> bool:
        """Whether it can label a reply."""
        return bool(self.rule or self.question)

    @property
    def digest(self) -> str:
        """Tells whether labels were made by this same rule: with the same judge, or the same code in its file."""
        file = Path((self.function or "").rpartition(":")[0]).expanduser()
        function = (file.read_bytes(), str(self.function).rpartition(":")[2]) if file.is_file() else self.function
        return sha256(
            repr((self.pattern, function, self.question, self.question and self.judge.name)).encode()
        ).hexdigest()

    def use_judge(self, judge: Client, section: str = "judge") -> None:
        """Set the model that answers `question`, and check it if there is a question to answer."""
        self.judge = judge
        if self.question:
            judge.check(section)

    def find(self, observed: Sequence[Observed]) -> list[bool | None]:
        """Return whether each reply shows the behaviour, or None where the rule or the judge cannot tell."""
        if self.rule:
            with calling("The labelling function"):
                answers = [self.rule(item.reply, item.row) for item in observed]
        else:
            requests = [f"{item.context}{item.reply}\n\n{self.question} Begin with yes or no." for item in observed]
            answers = self.judge.map(lambda request: self.judge.ask(request, read_yes), requests)
        return [_as_label(answer) for answer in answers]

    def _pattern_rule(self, pattern: str) -> Rule:
        try:
            compiled = re.compile(pattern)
        except re.error as error:
            raise InputError(f"{setting(f'{self.section}.pattern')} is not a regular expression: {error}.") from error
        return lambda text, row: bool(compiled.search(text))


def _as_label(answer: Any) -> bool | None:
    if answer is None or isinstance(answer, Unusable):
        return None
    if answer not in (0, 1):
        raise InputError(f"The labelling function must return True, False or None, not {answer!r}.")
    return bool(answer)
