"""PersuasiveToM (Yu et al.): multiple-choice questions on the persuader's and the persuadee's mental states."""

from pathlib import Path
from string import ascii_uppercase

from pydantic import Field

from datamodules.errors import InputError
from datamodules.records import Files, Record, Text
from datamodules.tom.scene import Question, Scene

_FILES = {
    f"{stem}_{suffix}.json": (kind, agent)
    for stem, kind in (("desire", "desire"), ("belief", "belief"), ("intent", "intention"))
    for suffix, agent in (("er", "persuader"), ("ee", "persuadee"))
}


class _Item(Record):
    dialogue_id: Text
    dialogue: Text
    background: str = ""
    question: Text
    choices: list[Text] = Field(min_length=2)
    answerkey: Text


def read_persuasive_tom(files: Files, path: Path) -> list[Scene]:
    """Read the makers' `data` folder, or one of its files. The background becomes the dialogue's first line."""
    if not path.exists():
        raise InputError(f"Cannot read {path}: No such file or directory. Check the path.")
    paths = [entry for entry in (sorted(path.iterdir()) if path.is_dir() else [path]) if entry.name.lower() in _FILES]
    if not paths:
        raise InputError(f"Found none of PersuasiveToM's files at {path}: {', '.join(_FILES)}.")
    return [
        _scene(place, item, *_FILES[file.name.lower()]) for file in paths for place, item in files.records(file, _Item)
    ]


def _scene(place: str, item: _Item, kind: str, agent: str) -> Scene:
    lettered = dict(zip(ascii_uppercase, item.choices, strict=False))
    if (answer := lettered.get(item.answerkey.upper())) is None:
        raise InputError(f"{place}: answerKey is {item.answerkey!r}, but the choices are {', '.join(lettered)}.")
    turns = tuple(filter(None, map(str.strip, [item.background, *item.dialogue.splitlines()])))
    question = Question(item.question, answer, tuple(dict.fromkeys(item.choices)), kind, agent)
    return Scene(item.dialogue_id.rsplit("-", 1)[0], turns, (question,), place, "persuade")
