"""The fingerprints of rows' texts, by which `Overlap` tells which rows are about the same thing.

Checkpoints store some of these, so a change to how one is computed needs a new version of that format.
"""

import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from datamodules.fingerprints import fingerprint

NO_KEY = 0
TEXT_FIELDS = np.dtype(
    [
        ("starts_item", bool),  # an item, such as a pair, may have several texts
        ("has_reply", bool),
        ("turn_count", np.int32),
        ("system", np.int64),
        ("as_prompt", np.int64),  # the system message and the prompt, marked as a prompt
        # These two stay the same when another layout divides the text into other fields.
        ("joined", np.int64),
        ("lines", np.int64),  # the prompt's lines in any order, and the reply if there is one
        ("group", np.int64),  # or NO_KEY
    ]
)
TURN_FIELDS = np.dtype(
    [
        ("prefix", np.int64),  # this turn and all before it
        ("under_system", np.int64),  # the prefix with the system message
        ("as_prompt", np.int64),  # the prefix, marked as the start of a prompt
        ("as_whole", np.int64),  # the prefix, marked as a whole row
        ("exchange", np.int64),  # the turn before and this one, with the system message. NO_KEY for the first
    ]
)


@dataclass(frozen=True)
class RowText:
    """The text by which a row is recognised. White space, letter case and the speakers' roles make no difference.

    Args:
        prompt: The turns before the reply, without the system message. For running text, the text.
        reply: The last turn, if the row has one to learn or to score.
        system: The system message.
        group: The name of a group that the file puts the row in.
    """

    prompt: tuple[str, ...]
    reply: str | None = None
    system: str = ""
    group: str | None = None

    @property
    def turns(self) -> list[str]:
        return [*(self.prompt or [""]), *([] if self.reply is None else [self.reply])]


@dataclass(frozen=True)
class RowKeys:
    """The fingerprints of some items' texts, in order.

    Args:
        texts: A record of `TEXT_FIELDS` for each text.
        turns: A record of `TURN_FIELDS` for each turn of each text.
    """

    texts: np.ndarray
    turns: np.ndarray

    @classmethod
    def of(cls, items: Iterable[Sequence[RowText]]) -> "RowKeys":
        """Take the fingerprints of each item's texts, of which it has at least one."""
        texts = []
        turns: list[tuple[int, ...]] = []
        for item in items:
            for number, text in enumerate(item):
                system_key = fingerprint("system", _normalise(text.system))
                text_turns = list(_turn_keys(text, system_key))
                has_reply = text.reply is not None
                _, prompt_key, *_ = text_turns[-1 - has_reply]
                as_prompt = fingerprint("prompt", prompt_key)
                group = fingerprint("group", text.group) if text.group else NO_KEY
                texts.append(
                    (number == 0, has_reply, len(text_turns), system_key, as_prompt, *_any_layout(text), group)
                )
                turns += text_turns
        return cls(np.array(texts, TEXT_FIELDS), np.array(turns, TURN_FIELDS))

    @classmethod
    def joined(cls, parts: Sequence["RowKeys"]) -> "RowKeys":
        """Return the keys of all the parts' items. There must be at least one part."""
        filled = [part for part in parts if len(part.texts)] or parts[:1]
        if len(filled) == 1:
            return filled[0]
        return cls(np.concatenate([part.texts for part in filled]), np.concatenate([part.turns for part in filled]))


def _normalise(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def _turn_keys(text: RowText, system_key: int) -> Iterator[tuple[int, int, int, int, int]]:
    """Yield the `TURN_FIELDS` of each turn."""
    prefix = 0
    previous = None
    for turn in map(_normalise, text.turns):
        prefix = fingerprint(prefix, turn)
        exchange = NO_KEY if previous is None else fingerprint("exchange", system_key, previous, turn)
        under_system = fingerprint(system_key, prefix)
        yield prefix, under_system, fingerprint("prompt", prefix), fingerprint("whole", prefix), exchange
        previous = turn


def _any_layout(text: RowText) -> tuple[int, int]:
    """Return the fields `joined` and `lines`. Without a reply they are the same."""
    parts = [text.system, *text.turns]
    joined = fingerprint("joined", _normalise("".join(parts)).replace(" ", ""))
    if text.reply is None:
        return joined, joined
    lines = (_normalise(line) for part in parts[:-1] for line in part.splitlines())
    # A document may stand before its question or after it.
    return joined, fingerprint("lines", sorted(filter(None, lines)), _normalise(text.reply))
