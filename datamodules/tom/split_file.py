"""The file that lists the conversations of each split."""

from pathlib import Path

from pydantic import AliasChoices, Field

from datamodules.errors import InputError
from datamodules.records import Files, Record
from datamodules.splits import SPLITS, Split


class _SplitFile(Record):
    train: list[str]
    val: list[str] = Field(validation_alias=AliasChoices("valid", "val", "validation", "dev"))
    test: list[str]


def read_sides(files: Files, path: Path) -> dict[str, Split]:
    """Read `{"train": [ids], "valid": [ids], "test": [ids]}` as each group's side."""
    sides: dict[str, Split] = {}
    for _, listed in files.records(path, _SplitFile):
        for split in SPLITS:
            for group in getattr(listed, split):
                if sides.setdefault(group, split) != split:
                    raise InputError(f"{path}: {group!r} is in both {sides[group]} and {split}. Keep it on one side.")
    return sides
