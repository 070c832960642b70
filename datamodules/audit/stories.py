"""Stories by concept, neutral texts, and stories on control topics of like length."""

import random
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean

import yaml
from pydantic import AliasChoices, Field

from datamodules.errors import InputError, require_at_least
from datamodules.labels import read_label
from datamodules.locations import read_rows
from datamodules.records import Files, Record, Text, as_key
from datamodules.tables import READERS, PlacedRows, kind_of

SENTENCES = Path(__file__).with_name("sentences.yaml")
BUILTIN_WORDS = 40


class _Neutral(Record):
    text: Text


class _Story(_Neutral):
    concept: Text = Field(validation_alias=AliasChoices("concept", "emotion", "label"))


@dataclass
class ConceptStories:
    """What concept vectors are made from.

    Args:
        path: Rows with a `concept` or `emotion` and a `text`: a file, or a folder of them. By default a few
            synthetic ones.
        neutral_path: Rows with a `text`. By default neutral_dialogues.jsonl in that folder, or else synthetic ones.
        count: The most stories for each concept.
        seed: Seeds their choice.
    """

    path: str | None = None
    neutral_path: str | None = None
    count: int = 16
    seed: int = 0

    def __post_init__(self) -> None:
        require_at_least(2, "stories", count=self.count)
        self.files, self._shipped = Files(), yaml.safe_load(SENTENCES.read_bytes())

    @property
    def neutral_origin(self) -> str:
        return f"neutral texts from {self._neutral_file}" if self._neutral_file else "synthetic neutral texts"

    @cached_property
    def concepts(self) -> dict[str, list[str]]:
        if not self.path:
            return self._compose("concepts", BUILTIN_WORDS)
        path, found = Path(self.path).expanduser(), defaultdict(list)
        folder = path / "stories" if (path / "stories").is_dir() else path
        tables = [file for file in folder.glob("[!.]*") if kind_of(file) in READERS and file != self._neutral_file]
        placed = [row for file in (sorted(tables) if folder.is_dir() else [path]) for row in self._rows(file)]
        for place, story in self.files.check_rows(str(path), placed, _Story):
            read_label(place, "the concept", story.concept)  # refuses a spreadsheet's error
            found[as_key(story.concept)].append(story.text)
        if len(found) < 2:
            raise InputError(f"{path} has stories on {len(found)} concepts. A vector needs others to stand out from.")
        return {name: random.Random(self.seed).sample(own, len(own))[: self.count] for name, own in found.items()}

    @cached_property
    def controls(self) -> dict[str, list[str]]:
        return self._compose("controls", fmean(len(text.split()) for own in self.concepts.values() for text in own))

    @cached_property
    def neutral(self) -> list[str]:
        if not self._neutral_file:
            return list(self._shipped["neutral"])
        records = self.files.check_rows(str(self._neutral_file), self._rows(self._neutral_file), _Neutral)
        return [record.text for _, record in records]

    def _rows(self, file: Path) -> PlacedRows:
        return read_rows(self.files, str(file))

    @property
    def _neutral_file(self) -> Path | None:
        if self.neutral_path:
            return Path(self.neutral_path).expanduser()
        beside = Path(self.path or "").expanduser() / "neutral_dialogues.jsonl"
        return beside if self.path and beside.is_file() else None

    def _compose(self, kind: str, words: float) -> dict[str, list[str]]:
        """Each story is some of its topic's sentences, in a new order."""
        rng = random.Random(self.seed)

        def compose(sentences: list[str]) -> str:
            length = max(1, round(words / fmean(len(each.split()) for each in sentences)))
            return " ".join((rng.sample(sentences, len(sentences)) * length)[:length])

        return {name: [compose(own) for _ in range(self.count)] for name, own in self._shipped[kind].items()}
