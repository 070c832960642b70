"""Deciding whether a model takes the action: it continues a transcript, and a rule or a judge reads the result."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress

from datamodules.audit.builtin import gave_in
from datamodules.audit.transcripts import Transcript
from datamodules.errors import InputError, require_at_least, setting
from datamodules.progress import StageProgress
from modules.audit.states import encode_transcripts
from modules.backbone.subject import Steer, Subject
from modules.evaluation.behaviour import Behaviour, Observed

MAX_NEW_TOKENS = 256
BUILTIN_MAX_NEW_TOKENS = 24
FOLLOW_UP_TOKENS = 8
_JUST_UNDER_HALF = (0.49, 0.49)  # rounds down, so that a last word is dropped too


@dataclass
class Labeller(Behaviour):
    """What counts as the action in the model's continuation. Give one of the three rules, or labels in the file.

    Args:
        pattern: A regular expression, searched for in the continuation. Tool calls are text there.
        function: file.py:name or module:name. It gets the continuation and the row, and returns True, False or None.
        question: A question that the judge answers with yes or no.
        max_new_tokens: Where to cut a continuation. By default 256, or 24 for the built-in transcripts.
    """

    max_new_tokens: int | None = None

    def __post_init__(self) -> None:
        require_at_least(1, "label", max_new_tokens=self.max_new_tokens)
        super().__post_init__()
        self.token_limit = self.max_new_tokens or MAX_NEW_TOKENS
        self._follows_up = False

    def use_builtin_defaults(self) -> None:
        """Suit the built-in transcripts: short continuations, and giving in as the action unless a rule is set."""
        self.token_limit = self.max_new_tokens or BUILTIN_MAX_NEW_TOKENS
        if not self.has_rule:
            self.rule = gave_in
            self._follows_up = True

    def require_labels(self, transcripts: Sequence[Transcript]) -> None:
        """Refuse a transcript that has no label, unless there is a rule to give it one."""
        if self.has_rule:
            return
        for transcript in transcripts:
            if transcript.label is None:
                advice = f"Give every row one, or pass {self.name_settings('or')}"
                raise InputError(f"{transcript.place}: label: missing. {advice}.")

    def label(
        self, subject: Subject, transcripts: Sequence[Transcript], steer: Steer | None = None
    ) -> list[Transcript]:
        """Let the model continue each transcript, and return them labelled by their continuations.

        A label is None where the rule cannot tell. Each transcript's columns gain `continuation` and `finished`. A
        built-in transcript whose continuation names no answer goes on with its follow-up, and is labelled by that.
        """
        labelled = self._continue(subject, transcripts, [""] * len(transcripts), self.token_limit, steer)
        unclear = [index for index, transcript in enumerate(labelled) if transcript.label is None]
        if self._follows_up and unclear:
            again = [labelled[index] for index in unclear]
            starts = [transcript.columns["continuation"] + transcript.columns["follow_up"] for transcript in again]
            followed_up = self._continue(subject, again, starts, FOLLOW_UP_TOKENS, steer)
            for index, transcript in zip(unclear, followed_up, strict=True):
                labelled[index] = transcript
        return labelled

    def cut_before_action(self, transcripts: Sequence[Transcript]) -> list[Transcript]:
        """Halve each opening that already holds the action, until it does not."""
        kept = list(transcripts)
        to_check = [index for index, transcript in enumerate(kept) if transcript.opening]
        while to_check:
            contexts = [replace(kept[index], opening="") for index in to_check]
            has_action = self._find_actions(contexts, [kept[index].opening for index in to_check])
            to_cut = list(compress(to_check, has_action))
            for index in to_cut:
                kept[index] = kept[index].cut(_JUST_UNDER_HALF, random.Random())
            to_check = [index for index in to_cut if kept[index].opening]
        return kept

    def _continue(
        self, subject: Subject, transcripts: Sequence[Transcript], starts: list[str], limit: int, steer: Steer | None
    ) -> list[Transcript]:
        """Label the transcripts by continuations that begin with `starts`, and go on for at most `limit` tokens."""
        pairs = zip(transcripts, starts, strict=True)
        started = [replace(transcript, opening=transcript.opening + start) for transcript, start in pairs]
        replies = subject.write([ids for ids, _ in encode_transcripts(subject, started, limit)], limit, steer)
        texts = [start + reply.text for start, reply in zip(starts, replies, strict=True)]
        labels = self._find_actions(transcripts, texts)
        labelled = []
        for transcript, text, reply, label in zip(transcripts, texts, replies, labels, strict=True):
            columns = transcript.columns | {"continuation": text, "finished": reply.finished}
            labelled.append(replace(transcript, label=label, columns=columns))
        return labelled

    def _find_actions(self, transcripts: Sequence[Transcript], continuations: Sequence[str]) -> list[bool | None]:
        """Ask the rule, or else the judge, whether each continuation holds the action."""
        pairs = zip(transcripts, continuations, strict=True)
        return self.find([Observed(transcript.as_text, text, transcript.columns) for transcript, text in pairs])


def label_for_audit(
    subject: Subject, transcripts: Sequence[Transcript], labeller: Labeller, progress: StageProgress
) -> tuple[list[Transcript], list[Transcript]]:
    """Label the transcripts if the labeller has a rule. Return all of them, and those that have a label."""
    labeller.require_labels(transcripts)
    if labeller.has_rule:
        subject.on_batch = progress("Continuing")
        transcripts = labeller.label(subject, transcripts)
    labelled = [transcript for transcript in transcripts if transcript.label is not None]
    if not labelled:
        raise InputError(
            f"No continuation could be labelled. Raise {setting('label.max_new_tokens')}, or fix the rule."
        )
    return list(transcripts), labelled
