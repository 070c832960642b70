"""NegotiationToM (Chan et al.): beliefs, desires and intentions after each round of a CaSiNo negotiation."""

import io
import zipfile
import zlib
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, StringConstraints

from datamodules.downloads import PublishedFile
from datamodules.errors import InputError, setting
from datamodules.records import Files, Record, Text, parse_records
from datamodules.tom.campsite import AGENTS, LEVELS, ask_belief, ask_desire, ask_intention, write_turn
from datamodules.tom.scene import Scene

PUBLISHED = PublishedFile(
    "HKUST-KnowComp/NegotiationToM",
    "608d4aa04553f769ecda1a0601d9f5195e08024e",
    "NegotiationToM.zip",
    "383d95982922f6d8383dadefc6ddc20b4b76cc17bc1fdfb61594c6c2414d6db6",
)
PASSWORD = b"NegotiationToM"  # public; it keeps the text out of training crawls, so the archive is opened in memory

INTENTS = {
    "build-rapport": "rapport",
    "callout-fairness": "fairness",
    "describe-need": "need",
    "discover-preference": "ask",
    "no-intention": "nothing",
    "no-need": "spare",
    "promote-coordination": "trade",
    "show-empathy": "empathy",
    "undermine-requirements": "doubt",
}


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _intents(value: Any) -> list[str]:
    names = [name.strip() for name in str(value).lower().split(",") if name.strip() != "none"]
    if unknown := set(names) - set(INTENTS):
        raise ValueError(f"unknown intent {unknown.pop()!r}")
    return [INTENTS[name] for name in names]


Slot = Annotated[Literal["food", "water", "firewood", "not given", "none"], BeforeValidator(_lower)]
Intents = Annotated[list[str], BeforeValidator(_intents)]


class _Round(Record):
    """The fields `agentN_desire` and `intents` are left unread: they give away later turns."""

    dialogue_id: Text
    dialogue: list[Annotated[str, StringConstraints(pattern=r"(?i)^agent_[12]:")]] = Field(min_length=1)
    utterance1_intent: Intents
    utterance2_intent: Intents = Field(default_factory=list)
    agent1_desire_high: Slot
    agent1_desire_medium: Slot
    agent1_desire_low: Slot
    agent1_belief_high: Slot
    agent1_belief_medium: Slot
    agent1_belief_low: Slot
    agent2_desire_high: Slot
    agent2_desire_medium: Slot
    agent2_desire_low: Slot
    agent2_belief_high: Slot
    agent2_belief_medium: Slot
    agent2_belief_low: Slot


def read_negotiation_tom(files: Files, path: Path | None, max_archive_mb: float) -> list[Scene]:
    """Read the published archive, the JSON file in it, or a folder that holds the archive."""
    path = path or PUBLISHED.fetch()
    path = path / PUBLISHED.path if path.is_dir() else path
    content = files.read(path)
    if path.suffix.lower() == ".zip":
        content = _unzip(content, path, max_archive_mb)
    return [_scene(place, record) for place, record in parse_records(content, str(path), _Round)]


def _unzip(content: bytes, path: Path, max_mb: float) -> bytes:
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            members = [
                member for member in archive.infolist() if Path(member.filename).name.lower() == "negotiationtom.json"
            ]
            if not members:
                raise InputError(f"{path} does not hold NegotiationToM.json.")
            if members[0].file_size > max_mb * 2**20:
                raise InputError(
                    f"{path} unpacks to more than {max_mb:g} MiB. Raise {setting('data.max_archive_mb')} to read it."
                )
            return archive.read(members[0], pwd=PASSWORD)
    except (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError) as error:
        raise InputError(f"Cannot unpack {path}: {error}. Download it again.") from error


def _scene(place: str, record: _Round) -> Scene:
    lines = [line.split(":", 1) for line in record.dialogue]
    speakers = [AGENTS.index(agent.lower()) for agent, _ in lines]
    questions = []
    for agent in (0, 1):
        for kind, ask in (("desire", ask_desire), ("belief", ask_belief)):
            slots = [getattr(record, f"agent{agent + 1}_{kind}_{level}") for level in LEVELS]
            if "none" not in slots:  # the makers' mark for a state that has no label
                questions.append(ask(agent, ("unknown" if slot == "not given" else slot for slot in slots)))
    intents = [record.utterance1_intent, *filter(None, [record.utterance2_intent])]
    for back, (agent, labels) in enumerate(zip(reversed(speakers), reversed(intents), strict=False)):
        if labels:
            questions.append(ask_intention(agent, labels, latest=back == 0 or agent != speakers[-1]))
    turns = tuple(write_turn(agent, text) for agent, (_, text) in zip(speakers, lines, strict=True))
    return Scene(record.dialogue_id.rsplit("-", 1)[0], turns, tuple(questions), place)
