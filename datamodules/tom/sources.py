"""The data sets and formats that `--data.source` names, and the split that comes with each."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

from datamodules.errors import InputError, setting
from datamodules.fingerprints import digest_of
from datamodules.records import Files
from datamodules.splits import SPLITS, Split, SplitVersion, divide, draw_sides
from datamodules.tom.bigtom import read_bigtom_scenes
from datamodules.tom.builtin import generate_scenes
from datamodules.tom.campsite import end_with_full_stops
from datamodules.tom.casino import read_casino
from datamodules.tom.jsonl import read_jsonl
from datamodules.tom.negotiation_tom import read_negotiation_tom
from datamodules.tom.persuasive_tom import read_persuasive_tom
from datamodules.tom.scene import Scene
from datamodules.tom.split_file import read_sides

SourceName = Literal["builtin", "negotiation_tom", "casino", "persuasive_tom", "bigtom", "builtin+bigtom", "jsonl"]
WITHOUT_NAMES = ("negotiation_tom", "casino")  # their speakers are read as Alice and Bob


@dataclass
class Source:
    """Where scenes come from. The arguments are those of `ToMDataModule`."""

    name: SourceName
    files: Files
    path: Path | None
    split_path: Path | None
    fractions: tuple[float, float]
    seed: int
    split_version: SplitVersion
    builtin_sizes: tuple[int, int, int]
    max_archive_mb: float

    def __post_init__(self) -> None:
        if self.name == "builtin" and (self.path or self.split_path):
            raise InputError(
                f"The built-in dialogues read no file. Say what yours is, as in {setting('data.source', 'jsonl')}."
            )
        if self.name in {"jsonl", "persuasive_tom"} and not self.path:
            raise InputError(f"{setting('data.source', self.name)} needs {setting('data.path')}.")

    @cached_property
    def given(self) -> tuple[dict[Split, list[Scene]], bool]:
        """The scenes by the split that comes with them, and whether none does, so that all count as training."""
        if self.name == "builtin":
            return self._generated, False
        scenes, sides = self._read()
        if self.name in WITHOUT_NAMES and self.split_version > 1:
            scenes = list(map(end_with_full_stops, scenes))
        if self.split_path:
            sides = read_sides(self.files, self.split_path)
        if not sides and (self.split_version == 1 or self.name.endswith("bigtom")):
            sides = draw_sides((scene.conversation for scene in scenes), *self.fractions, self.seed)
        asked = [scene for scene in scenes if scene.questions]
        if not sides:
            return {"train": asked}, True
        splits = divide(asked, lambda scene: scene.conversation, sides)
        if self.name == "builtin+bigtom":
            return {split: [*self._generated[split], *map(_set_apart, splits[split])] for split in SPLITS}, False
        return splits, False

    def generated_digests(self) -> dict[str, str]:
        """Return the SHA-256 of each split of the built-in dialogues, if the source has them."""
        splits = SPLITS if self.name.startswith("builtin") else ()
        return {f"builtin/{split}": digest_of(self._generated[split]) for split in splits}

    @cached_property
    def _generated(self) -> dict[Split, list[Scene]]:
        sizes = zip(SPLITS, self.builtin_sizes, strict=True)
        return {split: generate_scenes(split, count, self.seed) for split, count in sizes}

    def _read(self) -> tuple[list[Scene], dict[str, Split] | None]:
        if self.name == "negotiation_tom":
            return read_negotiation_tom(self.files, self.path, self.max_archive_mb), None
        if self.name == "casino":
            return read_casino(self.files, self.path)
        if self.name.endswith("bigtom"):
            return read_bigtom_scenes(self.files, self.path), None
        assert self.path is not None
        if self.name == "jsonl":
            return read_jsonl(self.files, self.path, read_groups=self.split_version > 1), None
        return read_persuasive_tom(self.files, self.path), None


def _set_apart(story: Scene) -> Scene:
    return replace(story, questions=tuple(replace(question, tier="bigtom") for question in story.questions))
