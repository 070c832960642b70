"""Counts of the rows that a data module kept, cut or dropped, so that none is lost silently."""

from dataclasses import dataclass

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

    def add(self, example: Example, tokens: int, chat: ChatFormat) -> None:
        """Count a row that is kept."""
        self.rows += 1
        self.tokens += tokens
        if any(chat.control_names.search(text) for text in example.texts):
            self.control_names += 1
