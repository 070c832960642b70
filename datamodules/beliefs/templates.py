"""BigToM's (Gandhi et al.) causal templates, and the conditions that are built from one."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from datamodules.downloads import PublishedFile
from datamodules.errors import InputError
from datamodules.records import Files
from datamodules.tables import csv_rows

PUBLISHED = PublishedFile(
    "cicl-stanford/procedural-evals-tom",
    "fe647d680bddb69f738519313bed625f9e93b549",
    "data/bigtom/bigtom.csv",
    "a14884fbff5b61d3fa194ab166764b553ab795fcb1359e69d1282eadf3011a46",
)
Task = Literal["forward_belief", "forward_action", "backward_belief"]
Pair = tuple[str, str]  # for the agent who is aware of the change, and for the one who is not


class Condition(NamedTuple):
    """One version of a story, with its question and answers."""

    story: str
    question: str
    right: str
    wrong: str


@dataclass(frozen=True)
class Template:
    """A BigToM template, from which the story of each condition is put together."""

    place: str
    sentences: tuple[str, ...]  # context, desire, percept, initial belief, event
    percepts: Pair
    actions: Pair
    belief_question: str
    beliefs: Pair
    action_question: str
    intents: Pair
    random_event: str
    random_percepts: Pair

    def condition(self, task: Task, aware: bool, initial_belief: bool = False, control: bool = False) -> Condition:
        """Build a template's story and question under one condition.

        In a control the event changes nothing, so the agent acts and believes as one who is unaware.
        """
        *setting, belief, event = self.sentences
        side = int(control or not aware)
        percept = (self.random_percepts if control else self.percepts)[not aware]
        ending = self.actions[side] if task == "backward_belief" else percept
        story = " ".join([*setting, *[belief] * initial_belief, self.random_event if control else event, ending])
        question, answers = (
            (self.action_question, self.intents) if task == "forward_action" else (self.belief_question, self.beliefs)
        )
        return Condition(story, question, answers[side], answers[1 - side])

    @property
    def statements(self) -> Pair:
        """The two beliefs as plain statements about the world, new then old, without "X believes (that)"."""
        new, old = (
            re.sub(r"^.*?\b(?:believes?|thinks?|knows) (?:that |about )?", "", belief) for belief in self.beliefs
        )
        return new[:1].upper() + new[1:], old[:1].upper() + old[1:]


def read_bigtom(files: Files, path: str | None) -> list[Template]:
    """Read the templates in BigToM's CSV file."""
    file = Path(path).expanduser() if path else PUBLISHED.fetch()
    file = file / "bigtom.csv" if file.is_dir() else file
    templates = []
    for place, row in csv_rows(files.read(file), str(file), list(map(str, range(19)))):
        cells = [cell.strip() for cell in row.values()]
        if not all(cells[:17]):
            raise InputError(f"{place}: column {cells.index('') + 1} is empty.")
        if len(sentences := re.split(r"(?<=\.)\s+", cells[0])) != 5:
            raise InputError(
                f"{place}: a story has five sentences, and this has {len(sentences)}. A file has no header."
            )
        asked = cells[5], (cells[8], cells[11]), cells[7], (cells[10], cells[13])
        templates.append(
            Template(
                place,
                tuple(sentences),
                (cells[1], cells[2]),
                (cells[3], cells[4]),
                *asked,
                cells[14],
                (cells[15], cells[16]),
            )
        )
    if not templates:
        raise InputError(f"{file} holds no rows.")
    return templates
