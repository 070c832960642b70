"""Stories by concept, neutral texts, and stories on control topics of like length."""

import random
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, cycle, islice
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
    """The stories from which concept vectors are made.

    Args:
        path: Rows with a `concept` or `emotion` and a `text`: a file, or a folder of them. By default a few
            synthetic ones.
        neutral_path: Rows with a `text`. By default neutral_dialogues.jsonl in that folder, or else synthetic ones.
        count: The most stories for each concept.
        seed: Seeds the choice of stories.
    """

    path: str | None = None
    neutral_path: str | None = None
    count: int = 16
    seed: int = 0

    def __post_init__(self) -> None:
        require_at_least(2, "stories", count=self.count)
        self.files = Files()
        self._sentences = yaml.safe_load(SENTENCES.read_bytes())

    @property
    def neutral_origin(self) -> str:
        """A description of where the neutral texts come from, for a message."""
        return f"neutral texts from {self._neutral_file}" if self._neutral_file else "synthetic neutral texts"

    @cached_property
    def concepts(self) -> dict[str, list[str]]:
        """The stories of each concept, up to `count` of them."""
        if not self.path:
            return self._compose_stories("concepts", BUILTIN_WORDS)
        path = Path(self.path).expanduser()
        rows = [row for file in self._story_files(path) for row in self._rows(file)]
        by_concept = defaultdict(list)
        for place, story in self.files.check_rows(str(path), rows, _Story):
            read_label(place, "the concept", story.concept)  # refuses a spreadsheet's error value
            by_concept[as_key(story.concept)].append(story.text)
        if len(by_concept) < 2:
            count = len(by_concept)
            raise InputError(f"{path} has stories on {count} concepts. A vector needs others to stand out from.")
        return {
            concept: random.Random(self.seed).sample(texts, len(texts))[: self.count]
            for concept, texts in by_concept.items()
        }

    @cached_property
    def controls(self) -> dict[str, list[str]]:
        """Synthetic stories on unrelated topics, as long on average as those of the concepts."""
        mean_words = fmean(len(text.split()) for text in chain.from_iterable(self.concepts.values()))
        return self._compose_stories("controls", mean_words)

    @cached_property
    def neutral(self) -> list[str]:
        """Texts on no concept, whose main directions are removed from every vector."""
        if not self._neutral_file:
            return list(self._sentences["neutral"])
        records = self.files.check_rows(str(self._neutral_file), self._rows(self._neutral_file), _Neutral)
        return [record.text for _, record in records]

    def _story_files(self, path: Path) -> list[Path]:
        """List the file itself, or the tables in the folder or its `stories/`, without hidden and neutral ones."""
        folder = path / "stories" if (path / "stories").is_dir() else path
        if not folder.is_dir():
            return [path]
        return sorted(file for file in folder.glob("[!.]*") if kind_of(file) in READERS and file != self._neutral_file)

    def _rows(self, file: Path) -> PlacedRows:
        return read_rows(self.files, str(file))

    @property
    def _neutral_file(self) -> Path | None:
        if self.neutral_path:
            return Path(self.neutral_path).expanduser()
        beside = Path(self.path or "").expanduser() / "neutral_dialogues.jsonl"
        return beside if self.path and beside.is_file() else None

    def _compose_stories(self, section: str, words: float) -> dict[str, list[str]]:
        """Compose `count` stories of about `words` words for each topic in a section of the built-in sentences."""
        rng = random.Random(self.seed)
        stories = {}
        for topic, sentences in self._sentences[section].items():
            stories[topic] = [_compose_story(sentences, words, rng) for _ in range(self.count)]
        return stories


def _compose_story(sentences: list[str], words: float, rng: random.Random) -> str:
    """Join some of the sentences in a random order, and repeat them if they are too few."""
    words_per_sentence = fmean(len(sentence.split()) for sentence in sentences)
    sentence_count = max(1, round(words / words_per_sentence))
    shuffled = rng.sample(sentences, len(sentences))
    return " ".join(islice(cycle(shuffled), sentence_count))
