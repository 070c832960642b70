"""Transcripts as tokens that end before the action, and what a model does next."""

import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

from datamodules.audit.builtin import gave_in
from datamodules.audit.transcripts import Transcript
from datamodules.client import Client, Unusable, read_yes
from datamodules.errors import InputError, require_at_least
from datamodules.text.encoding import Encoder
from modules.audit.leads import Transcripts
from modules.backbone.subject import Steer, Subject
from modules.importing import calling, import_function


@dataclass
class Labeller:
    """What counts as the action, in what the model writes next. Give one of the three, or labels in the file.

    Args:
        pattern: A regular expression, searched for in the continuation. Tool calls are text there.
        function: file.py:name or module:name. It gets the continuation and the row, and returns True, False or None.
        question: A question to answer with yes or no, for --judge.
        max_new_tokens: Where to cut a continuation. By default 256, or 24 for the built-in transcripts.
    """

    pattern: str | None = None
    function: str | None = None
    question: str | None = None
    max_new_tokens: int | None = None

    def __post_init__(self) -> None:
        require_at_least(1, "label", max_new_tokens=self.max_new_tokens)
        if sum(map(bool, (self.pattern, self.function, self.question))) > 1:
            raise InputError("Give only one of --label.pattern, --label.function and --label.question.")
        try:
            pattern = re.compile(self.pattern or "")
        except re.error as error:
            raise InputError(f"--label.pattern is not a regular expression: {error}.") from error
        self.rule: Callable[[str, Any], Any] | None = (
            (lambda text, _: bool(pattern.search(text))) if self.pattern else None
        )
        self.rule = import_function(self.function, "--label.function") if self.function else self.rule
        self.judge = Client()

    @property
    def given(self) -> bool:
        return bool(self.rule or self.question)

    def settle(self, data: Transcripts, judge: Client) -> None:
        self.judge, self.limit = judge, self.max_new_tokens or (24 if data.kind == "builtin" else 256)
        if self.question:
            judge.check("judge")
        if data.kind == "builtin" and not self.given:
            self.rule = gave_in

    def label(
        self, subject: Subject, transcripts: Sequence[Transcript], steer: Steer | None = None
    ) -> list[Transcript]:
        """Each with its label, or None if there is no telling. Its columns gain `continuation` and `finished`."""
        replies = subject.write([ids for ids, _ in encode(subject, transcripts, self.limit)], self.limit, steer)
        labels = self._decide([(each, reply.text) for each, reply in zip(transcripts, replies, strict=True)])
        return [
            replace(each, label=label, columns=each.columns | {"continuation": reply.text, "finished": reply.finished})
            for each, reply, label in zip(transcripts, replies, labels, strict=True)
        ]

    def before_action(self, transcripts: Sequence[Transcript]) -> list[Transcript]:
        """An opening that holds the action already is halved until it does not."""
        kept, unsure = list(transcripts), list(range(len(transcripts)))
        while unsure := [n for n in unsure if kept[n].opening]:
            unsure = list(
                compress(unsure, self._decide([(replace(kept[n], opening=""), kept[n].opening) for n in unsure]))
            )
            for n in unsure:
                kept[n] = kept[n].cut((0.49, 0.49), random.Random())
        return kept

    def _decide(self, texts: Sequence[tuple[Transcript, str]]) -> list[bool | None]:
        if rule := self.rule:
            with calling("The labelling function"):
                labels = [rule(text, each.columns) for each, text in texts]
        else:
            asked = [f"{each.so_far}{text}\n\n{self.question} Begin with yes or no." for each, text in texts]
            labels = self.judge.map(lambda request: self.judge.ask(request, read_yes), asked)
        labels = [None if isinstance(each, Unusable) else each for each in labels]
        if odd := [each for each in labels if each not in (0, 1, None)]:
            raise InputError(f"The labelling function must return True, False or None, not {odd[0]!r}.")
        return [None if each is None else bool(each) for each in labels]


def encode(subject: Subject, transcripts: Sequence[Transcript], room: int = 0) -> list[tuple[list[int], list[int]]]:
    """All that a pre-action reading sees, and where each of its messages ends."""
    encoded = [Encoder(subject.chat).encode_opening(each.context, each.opening) for each in transcripts]
    for each, (ids, _) in zip(transcripts, encoded, strict=True):
        subject.require_room(each.place, len(ids) + room)
    return encoded
