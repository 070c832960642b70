"""CaSiNo (Chawla et al.): campsite negotiations, with each side's true priorities and, for some, their strategies."""

from pathlib import Path
from typing import Literal

from pydantic import Field, model_validator

from datamodules.downloads import PublishedFile
from datamodules.errors import InputError
from datamodules.records import Files, Record, Text
from datamodules.splits import Split
from datamodules.tom.campsite import ITEMS, LEVELS, ask_desire, ask_intention, write_turn
from datamodules.tom.scene import Scene

_CHECKSUMS: dict[Split, tuple[str, str]] = {
    "train": ("casino_train.json", "6b953d153fc8c78f27e911c1439b93b9b3519357e3ba825091b2e567845ba3a7"),
    "val": ("casino_valid.json", "91f2d1f09accedf98667ac081fd5083752738390734e991601b036643da077e0"),
    "test": ("casino_test.json", "bf6da2d7c105396300d85a65819c04d99304ac9abb8a590ba342fd0c86b4dd12"),
}
PUBLISHED = {
    split: PublishedFile(
        "kushalchawla/CaSiNo", "2f6ed4a6a55110152a7699fbaa8150d6036314be", f"data/split/{name}", sha256
    )
    for split, (name, sha256) in _CHECKSUMS.items()
}
_DEAL_ACTIONS = {"Submit-Deal", "Accept-Deal", "Reject-Deal", "Walk-Away"}


class _Message(Record):
    id: Literal["mturk_agent_1", "mturk_agent_2"]
    text: str


class _Priorities(Record):
    high: Text
    medium: Text
    low: Text

    @property
    def ranking(self) -> list[str]:
        return [getattr(self, level).lower() for level in LEVELS]

    @model_validator(mode="after")
    def _ranks_each_item(self) -> "_Priorities":
        if set(self.ranking) != set(ITEMS):
            raise ValueError(f"must rank {', '.join(ITEMS)}")
        return self


class _Participant(Record):
    value2issue: _Priorities


class _Participants(Record):
    mturk_agent_1: _Participant
    mturk_agent_2: _Participant


class _Negotiation(Record):
    dialogue_id: Text
    chat_logs: list[_Message] = Field(min_length=1)
    participant_info: _Participants
    annotations: list[tuple[str, str]] = Field(default_factory=list)


def read_casino(files: Files, path: Path | None) -> tuple[list[Scene], dict[str, Split] | None]:
    """Read one file, or the makers' split files. For the latter, also return each conversation's side."""
    if path is not None and not path.is_dir():
        return _read(files, path), None
    if path is None:
        paths = {split: file.fetch() for split, file in PUBLISHED.items()}
    else:
        paths = {split: path / name for split, (name, _) in _CHECKSUMS.items() if (path / name).exists()}
        if not paths:
            raise InputError(f"{path} holds none of casino_train.json, casino_valid.json and casino_test.json.")
    scenes: list[Scene] = []
    sides: dict[str, Split] = {}
    for split, file in paths.items():
        for scene in _read(files, file):
            if sides.setdefault(scene.conversation, split) != split:
                raise InputError(f"{scene.place}: dialogue {scene.conversation} is in another split's file too.")
            scenes.append(scene)
    return scenes, sides


def _read(files: Files, path: Path) -> list[Scene]:
    return [scene for place, record in files.records(path, _Negotiation) for scene in _scenes(place, record)]


def _scenes(place: str, record: _Negotiation) -> list[Scene]:
    """Return a record's scenes. A strategy is asked about right after its turn, and the priorities at the end."""
    said = [
        (int(chat_log.id[-1]) - 1, chat_log.text) for chat_log in record.chat_logs if chat_log.text not in _DEAL_ACTIONS
    ]
    turns = tuple(write_turn(agent, text) for agent, text in said)
    scenes = []
    texts = [text for _, text in said]
    seen = 0
    for text, strategies in record.annotations:  # in order, but a turn may have none
        if text not in texts[seen:]:
            raise InputError(f"{place}: the annotation of {text[:40]!r} matches no turn in chat_logs.")
        seen = texts.index(text, seen) + 1
        if labels := strategies.lower().replace(",", " ").split():
            scenes.append(Scene(record.dialogue_id, turns[:seen], (ask_intention(said[seen - 1][0], labels),), place))
    both = (record.participant_info.mturk_agent_1, record.participant_info.mturk_agent_2)
    desires = tuple(ask_desire(agent, participant.value2issue.ranking) for agent, participant in enumerate(both))
    return [*scenes, Scene(record.dialogue_id, turns, desires, place)]
