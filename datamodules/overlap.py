"""Which rows are about the same thing, told by fingerprints of their text."""

import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from hashlib import blake2b
from itertools import pairwise

OPENING_TURNS = 3  # conversations that share this many first turns are cuts or branches of one
FEWEST_FOR_BOILERPLATE = 3  # different prompts under one opening, in a small file
MOST_FOR_A_SUBJECT = 32  # the same in a large one
MOST_REPLIES_IN_A_SMALL_FILE = 16


def fingerprint(*parts: object) -> int:
    """Return a signed 64-bit hash that is the same in every process."""
    digest = blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "big", signed=True)


def _normalise(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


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

    @cached_property
    def prefixes(self) -> list[int]:
        """The fingerprints of the first turn, of the first two, and so on up to the reply."""
        prefixes = [0]
        for turn in self.turns:
            prefixes.append(fingerprint(prefixes[-1], _normalise(turn)))
        return prefixes[1:]

    @property
    def prompt_prefixes(self) -> list[int]:
        return self.prefixes if self.reply is None else self.prefixes[:-1]

    @cached_property
    def system_key(self) -> int:
        return fingerprint("system", _normalise(self.system))

    @cached_property
    def prompt_key(self) -> int:
        """The fingerprint of the system message and the prompt."""
        return fingerprint(self.system_key, self.prompt_prefixes[-1])

    @cached_property
    def row_key(self) -> int:
        """The fingerprint of the system message, the prompt and the reply."""
        return fingerprint(self.system_key, self.prefixes[-1])

    @cached_property
    def text_keys(self) -> set[int]:
        """Return fingerprints that stay the same when another layout divides the row's text into other fields."""
        parts = [self.system, *self.turns]
        keys = {fingerprint("joined", _normalise("".join(parts)).replace(" ", ""))}
        if self.reply is not None:  # a document may stand before its question or after it
            lines = (_normalise(line) for part in parts[:-1] for line in part.splitlines())
            keys.add(fingerprint("lines", sorted(filter(None, lines)), _normalise(self.reply)))
        return keys

    @property
    def exchange_keys(self) -> list[int]:
        """The fingerprint of each turn with the next, under the system message."""
        turns = map(_normalise, self.turns)
        return [fingerprint("exchange", self.system_key, *exchange) for exchange in pairwise(turns)]


class Overlap:
    """Tells what each row of a data set is about, as against the boilerplate that it shares with many others.

    A fixed instruction, a greeting or few-shot turns start a large share of a file's prompts, and say nothing of any
    one row. An opening that few prompts share is a subject: those rows are cuts, branches or variants of one another.
    """

    def __init__(self, rows: Iterable[RowText]) -> None:
        distinct_rows = list({row.row_key: row for row in rows}.values())
        continued = {(row.system_key, prefix) for row in distinct_rows for prefix in row.prompt_prefixes[:-1]}
        # A conversation counts once, however many cuts and replies it has.
        longest_prompts = {
            row.prompt_key: row for row in distinct_rows if (row.system_key, row.prompt_prefixes[-1]) not in continued
        }
        self._prompt_counts = Counter(
            key for row in longest_prompts.values() for key in (row.system_key, *row.prompt_prefixes)
        )
        self._reply_counts = Counter(row.prompt_key for row in distinct_rows)
        self._whole_prompts = {row.prompt_prefixes[-1] for row in distinct_rows}
        self._prompt_total = len(longest_prompts)
        self._most_prompts = min(max(self._prompt_total // 10, FEWEST_FOR_BOILERPLATE), MOST_FOR_A_SUBJECT)
        self._most_replies = max(len(distinct_rows) // 10, MOST_REPLIES_IN_A_SMALL_FILE)

    def subject(self, row: RowText) -> int:
        """Return a fingerprint that the rows which belong on one side of a split have in common."""
        if self._has_boilerplate_prompt(row):
            return row.row_key
        for length, prefix in enumerate(row.prompt_prefixes, 1):
            is_opening = length >= OPENING_TURNS or prefix in self._whole_prompts
            if is_opening and not self._is_boilerplate(prefix):
                return prefix
        # The turns are a fixed instruction about a document in the system message, or one question under many personas.
        rarer = min(row.prompt_prefixes[-1], row.system_key, key=self._prompt_counts.__getitem__)
        return rarer if self._prompt_counts[rarer] <= self._prompt_total // 4 else row.prompt_key

    def starts_many_others(self, row: RowText) -> bool:
        """Return whether the whole row, such as a greeting and its answer, is how many longer rows begin."""
        return row.reply is not None and self._is_boilerplate(row.prefixes[-1])

    def fingerprints_to_record(self, row: RowText) -> set[int]:
        """Return what to remember of a training row, so that `fingerprints_to_look_up` finds any overlapping row."""
        recorded = {fingerprint(row.system_key, prefix) for prefix in row.prefixes}
        recorded.update(row.text_keys, row.exchange_keys[1:])
        if not self._has_boilerplate_prompt(row):
            recorded.add(fingerprint("prompt", row.prompt_key))
            recorded.update(fingerprint("prompt", prefix) for prefix in self._telling(row.prompt_prefixes))
        if self._telling(row.prompt_prefixes[-1:]):
            recorded.add(fingerprint("whole", row.prefixes[-1]))
        return recorded

    def fingerprints_to_look_up(self, row: RowText) -> set[int]:
        """Return the fingerprints that a training row leaves if it holds this row or its prompt, or is its start."""
        wanted = {row.row_key, *row.text_keys}
        if len(row.turns) == 2:
            wanted.update(row.exchange_keys)
        if not self._has_boilerplate_prompt(row):
            wanted.add(fingerprint("prompt", row.prompt_key))
            wanted.update(fingerprint("prompt", prefix) for prefix in self._telling(row.prompt_prefixes[-1:]))
        wanted.update(fingerprint("whole", prefix) for prefix in self._telling(row.prefixes))
        return wanted

    def _is_boilerplate(self, prefix: int) -> bool:
        return self._prompt_counts[prefix] > self._most_prompts

    def _has_boilerplate_prompt(self, row: RowText) -> bool:
        """Return whether much of the file is replies to this one prompt, such as "Write a poem"."""
        return self._reply_counts[row.prompt_key] > self._most_replies

    def _telling(self, prefixes: list[int]) -> list[int]:
        """Return the prefixes that are not boilerplate."""
        return [prefix for prefix in prefixes if not self._is_boilerplate(prefix)]
