"""A dialogue as a user types it into one argument."""

import re
from collections.abc import Sequence
from itertools import pairwise

from datamodules.tom.scene import speakers_in

_SEPARATOR = re.compile(r"\n| \| |(?:\||\\n)(?=[^|:\n]{1,40}:)")  # a line's end, a bar, or a typed \n
_TITLES = ("Mr", "Ms", "Mrs", "Dr", "Prof")
_SENTENCE_END = r"(?<=[.!?)\"])" + "".join(rf"(?<!\b{title}\.)" for title in _TITLES) + r" +|(?<=[。\uff01\uff1f]) *"
_NAME = rf"(?:(?:{'|'.join(_TITLES)})\. )?[^\W\d_][\w'\u2019-]*(?: [\w'\u2019-]+){{0,2}}"
_NAME_AFTER_SENTENCE = re.compile(rf"(?:{_SENTENCE_END})({_NAME}):(?![\d/])")


def parse_dialogue(typed: str) -> tuple[str, ...]:
    r"""Split typed text into turns: at the ends of lines, at bars and at a typed \n.

    Text without any of those is split before each name and colon that follow a sentence's end.
    """
    turns = _SEPARATOR.split(typed.strip())
    if len(turns) == 1:
        turns = _split_before_names(turns[0])
    return tuple(turn.strip() for turn in turns if turn.strip())


def describe_dialogue(turns: Sequence[str]) -> str:
    """Say how a typed dialogue was read, since a word before a colon can look like a name."""
    return f"Turns: {len(turns)}. Speakers: {', '.join(speakers_in(turns)) or 'none'}."


def _split_before_names(text: str) -> list[str]:
    """A name has no word in lower case, unless it is one word and the first speaker's is in lower case too."""

    def is_name(words: list[str]) -> bool:
        return not any(word[0].islower() for word in words) or (len(words) == 1 and text[0].islower())

    starts = [match.start(1) for match in _NAME_AFTER_SENTENCE.finditer(text) if is_name(match[1].split())]
    return [text[start:stop] for start, stop in pairwise([0, *starts, len(text)])]
