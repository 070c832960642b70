"""Users' own dialogues and questions."""

from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, field_validator, model_validator
from scipy.cluster.hierarchy import DisjointSet

from datamodules.errors import InputError
from datamodules.records import Files, Record, Text, as_key, check_row
from datamodules.rows import Row, spell_groups_alike
from datamodules.tables import file_rows
from datamodules.tom.scene import Question, Scene, find_twins

# A label becomes part of a result's key, such as test/<kind>/<agent>/accuracy.
Label = Annotated[str | None, BeforeValidator(lambda label: as_key(str(label)) or None)]
_RESERVED_LABELS = ("control", "true_belief", "false_belief", "belief_pairs", "two_beliefs", "speech")


class _OpenRecord(Record):
    """A record that allows unknown keys, but refuses one that looks like a misspelling of a key that it lacks."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_slips(cls, row: Any) -> Any:
        keys = {key.strip().lower() for key in row} if isinstance(row, dict) else set()
        for key in sorted(keys - set(cls.model_fields)):
            if meant := get_close_matches(key, set(cls.model_fields) - keys, n=1, cutoff=0.8):
                raise ValueError(f"found the key {key!r}; rename it to {meant[0]!r}")
        return row


class _Question(_OpenRecord):
    part_of: ClassVar[str] = "questions"

    question: Text
    answer: Text | None = None
    choices: list[Text] = Field(default_factory=list)
    kind: Label = None
    agent: Label = None
    false_belief: bool | None = None

    @field_validator("kind", "agent")
    @classmethod
    def _not_reserved(cls, label: str | None) -> str | None:
        if label in _RESERVED_LABELS:
            raise ValueError(f"results already use the name {label!r}; choose another")
        return label

    @model_validator(mode="after")
    def _answer_is_a_choice(self) -> "_Question":
        self.choices = list(dict.fromkeys(self.choices))
        if self.answer and self.choices and self.answer not in self.choices:
            alike = [choice for choice in self.choices if choice.casefold() == self.answer.casefold()]
            if len(alike) != 1:
                raise ValueError(f"the answer {self.answer!r} is not among the choices")
            self.answer = alike[0]
        return self

    def as_question(self) -> Question:
        pair = None if self.false_belief is None else "belief"
        return Question(
            self.question, self.answer, tuple(self.choices), self.kind, self.agent, self.false_belief, pair=pair
        )


class _Row(_OpenRecord):
    dialogue: list[Text] = Field(min_length=1)
    questions: list[_Question] = Field(min_length=1)
    conversation: str = ""


def _read_rows(files: Files, path: Path, read_groups: bool) -> list[tuple[str, _Row]]:
    """Check every row. Its `conversation`, or else its `group`, is spelled as in the first row of that conversation."""
    files.take_digest(path)
    rows = [Row(place, cells) for place, cells in file_rows(path, str(path), "json")]
    if not rows:
        raise InputError(f"{path} holds no rows.")
    if read_groups:
        spell_groups_alike(rows, "conversation")
    records = [(row.place, check_row(row.place, row, _Row)) for row in rows]
    files.report_rows(str(path), rows)
    return records


def read_jsonl(files: Files, path: Path, *, need_answers: bool = True, read_groups: bool = True) -> list[Scene]:
    """Read a file of dialogues with questions.

    A row without `conversation` joins that of a row which it continues, or which continues it. With
    `false_belief`, any row joins a twin that has the same turns in another order.

    Version 1 of the split turns `read_groups` off: it knew only `conversation`, exactly as written.
    """
    rows = _read_rows(files, path, read_groups)
    names: dict[tuple[str, ...], str] = {}
    unnamed = {tuple(row.dialogue) for _, row in rows if not row.conversation}
    for _, row in rows:
        if row.conversation:
            starts = (tuple(row.dialogue[:length]) for length in range(1, len(row.dialogue)))
            names |= dict.fromkeys([*unnamed.intersection(starts), tuple(row.dialogue)], row.conversation)
    for number, (_, row) in enumerate(rows, 1):
        names.setdefault(tuple(row.dialogue), f"row {number}")
    scenes = []
    for place, row in rows:
        unanswered = [index for index, question in enumerate(row.questions) if question.answer is None]
        if need_answers and unanswered:
            raise InputError(f"{place}: questions[{unanswered[0]}].answer: missing.")
        turns = tuple(row.dialogue)
        inherited = next(names[turns[:length]] for length in range(1, len(turns) + 1) if turns[:length] in names)
        questions = tuple(question.as_question() for question in row.questions)
        scenes.append(Scene(row.conversation or inherited, turns, questions, place))
    if read_groups:
        _join_twins(scenes)
    if need_answers:
        _check_twins(files, scenes)
    return scenes


def _join_twins(scenes: list[Scene]) -> None:
    """Give conversations that share twins the name of the first of them, so that they stay in one split."""
    conversations = list(dict.fromkeys(scene.conversation for scene in scenes))
    joined = DisjointSet(conversations)
    first_with_turns: dict[tuple[str, ...], str] = {}
    for scene in scenes:
        if any(question.false_belief is not None for question in scene.questions):
            twin = first_with_turns.setdefault(tuple(sorted(scene.turns)), scene.conversation)
            joined.merge(twin, scene.conversation)
    first_of_set = {joined[conversation]: conversation for conversation in reversed(conversations)}
    for scene in scenes:
        scene.conversation = first_of_set[joined[scene.conversation]]


def _check_twins(files: Files, scenes: list[Scene]) -> None:
    """Refuse a pair that contradicts itself, and say which questions with `false_belief` are in no pair."""
    marked = [(scene, question) for scene in scenes for question in scene.questions if question.pair]
    pairs = find_twins(marked)
    for first, second in pairs:
        (scene, question), (twin, twin_question) = marked[first], marked[second]
        twins = f"{scene.place} and {twin.place} answer {question.text!r} differently"
        if scene.turns == twin.turns:
            raise InputError(f"{twins}, but have the same dialogue. Correct one of them.")
        if question.false_belief == twin_question.false_belief:
            raise InputError(f"{twins}, but have the same false_belief. Make it true in one and false in the other.")
    paired = {place for pair in pairs for place in pair}
    if alone := [scene.place for place, (scene, _) in enumerate(marked) if place not in paired]:
        files.warn(
            f"Questions with false_belief but no twin: {len(alone)}, the first at {alone[0]}. They count alone, and "
            "in no pair. Twins are exactly two rows with one conversation, question and choices, and other answers."
        )
