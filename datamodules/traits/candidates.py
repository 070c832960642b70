"""Training rows that are kept as their file has them, so that some can be written out again."""

from dataclasses import dataclass
from typing import Any

from datamodules.cells import numbers_as_written
from datamodules.locations import read_rows
from datamodules.records import Files
from datamodules.rows import Row
from datamodules.text import Conversation, Example
from datamodules.text.columns import Columns
from datamodules.text.purposes import Skipped, read_to_learn
from datamodules.text.reading import read_examples


@dataclass(frozen=True)
class Candidate:
    """A row's cells, and what fine-tuning would learn from it, which is None for a row that it leaves out."""

    cells: dict[str, Any]
    example: Example | None


def read_candidates(files: Files, location: str, columns: Columns | None = None) -> list[Candidate]:
    """Read every row as fine-tuning does, and keep its own cells beside it."""
    outcomes: list[Example | Skipped] = []

    def read_and_keep(place: str, row: Row, only: str | None) -> Example | Skipped:
        outcomes.append(read_to_learn(place, row, only))
        return outcomes[-1]

    read_examples(files, location, read=read_and_keep, columns=columns)
    return [
        Candidate(numbers_as_written(cells), None if isinstance(outcome, Skipped) else outcome)
        for (_, cells), outcome in zip(read_rows(files, location), outcomes, strict=True)
    ]


def trained_text(example: Example) -> str:
    """Return the text of all the replies that would be learned."""
    if isinstance(example, Conversation):
        return "\n".join(example.messages[reply]["content"] for reply in example.replies)
    return example.completion or ""
