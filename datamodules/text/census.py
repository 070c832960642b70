"""Counts of the rows that a data module kept, cut or dropped, so that none is lost silently."""

from collections import Counter
from dataclasses import dataclass, fields

from datamodules.batching import ChatFormat
from datamodules.text.example import Example


@dataclass
class Census:
    """Counts of what became of one split's rows when they were tokenised."""

    rows: int = 0  # kept, whole or truncated
    tokens: int = 0
    trained_tokens: int = 0
    truncated: int = 0
    dropped: int = 0
    empty_replies: int = 0
    control_names: int = 0  # rows that hold the name of a control token

    @classmethod
    def of(cls, counts: Counter[str]) -> "Census":
        """Take the counts that have a field's name."""
        return cls(**{field.name: counts[field.name] for field in fields(cls)})


def count_kept_row(counts: Counter[str], example: Example, tokens: int, chat: ChatFormat) -> None:
    """Add a row that is kept to the counts for a `Census`."""
    counts["rows"] += 1
    counts["tokens"] += tokens
    counts["control_names"] += any(chat.control_names.search(text) for text in example.texts)
