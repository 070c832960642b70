"""What a row gives for each purpose: a reply to learn, or a prompt to answer. Some rows give nothing."""

from dataclasses import dataclass
from typing import Any

from datamodules.errors import InputError, columns_setting
from datamodules.labels import read_boolean, read_label, truth_of
from datamodules.rows import Row
from datamodules.text.example import Conversation, Example
from datamodules.text.formats import LEADS, read_example
from datamodules.text.messages import ROLES
from datamodules.text.pairs import SIDES, read_preference

VERDICTS = ("desirable", "kto_tag")
THREAD_COLUMNS = ("parent_id", "message_id", "conversation_id", "message_tree_id", "thread_id", "turn", "turn_id")


@dataclass(frozen=True)
class Skipped:
    """Stands for a row that is left out. `reason` follows a count, as in "3 with a reply marked as bad"."""

    reason: str


LONE_TURN = Skipped("with one turn of a thread (join each thread's turns into `messages`)")


def read_to_learn(place: str, row: Any, only: str | None = None) -> Example | Skipped:
    """Read a row for fine-tuning. A pair that has no other reply gives its chosen one."""
    row = Row.of(place, row)
    if _is_lone_turn(row):
        return LONE_TURN
    is_pair = not only and row.keys() >= set(SIDES)
    if is_pair and not row.find(["output", "completion"]):
        whole_row = read_example(place, row) if row.find(["messages"]) else None
        if whole_row is None or whole_row.completion is None:
            example = read_preference(place, row).chosen
            row.used.discard("rejected")
            return example
    example = read_example(place, row, only)
    is_running_text = not isinstance(example, Conversation) and not example.prompt
    if not is_running_text and _is_marked_bad(row):
        return Skipped(f"with a reply marked as bad (pass {columns_setting(label=None)} if that is no verdict)")
    return example


def read_prompt(place: str, row: Any, only: str | None = None) -> Example | Skipped:
    """Read a row or a pair whose prompt is to be answered, whatever its own reply is worth."""
    row = Row.of(place, row)
    if _is_lone_turn(row):
        return LONE_TURN
    if not only and row.keys() & set(SIDES):
        return read_preference(place, row).chosen
    return read_example(place, row, only, need_reply=False)


def _is_lone_turn(row: Row) -> bool:
    """Return whether the row is one message, as in OASST's tables, whose first turns have a null for `parent_id`."""
    if row.find(LEADS) not in ("text", None) or row.keys() & set(SIDES) or "role" not in row:
        return False
    return str(row["role"]).strip().lower() in ROLES or bool(row.keys() & set(THREAD_COLUMNS))


def _is_marked_bad(row: Row) -> bool:
    """Return whether `desirable` or LLaMA-Factory's `kto_tag` is false, or else `label`, as in TRL's unpaired
    preferences.
    """
    if column := row.find(VERDICTS):
        return read_boolean(row.place, column, row.take(column)) is False
    if isinstance(row.get("label"), list | dict):
        return False
    label = read_label(row.place, "label", row.get("label"))
    if label in ("true", "false"):
        row.take("label")
        return label == "false"
    if truth_of(label) is False and row.binary_label:
        raise InputError(
            f"{row.place}: label is {row['label']!r}, which may mark a bad reply or name a class. Pass "
            f"{columns_setting(desirable='label')} to leave such rows out, or {columns_setting(label=None)} to train "
            "on all."
        )
    return False
