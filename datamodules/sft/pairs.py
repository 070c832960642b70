"""TRL's preference formats and Alpaca's. Each side is read as a row for fine-tuning."""

from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

from datamodules.errors import InputError
from datamodules.sft.example import Conversation, Example, Passage
from datamodules.sft.formats import from_json, holds_messages, read_cells, read_example

SIDES = ("chosen", "rejected")


@dataclass(frozen=True)
class Preference:
    chosen: Example
    rejected: Example

    @property
    def opening(self) -> str:
        return self.chosen.opening

    @property
    def openings(self) -> list[str]:
        return self.chosen.openings

    @property
    def group(self) -> str | None:
        return self.chosen.group

    @property
    def replies(self) -> tuple[str, str]:
        return self.chosen.completion or "", self.rejected.completion or ""


def read_preference(place: str, row: Any, _only: str | None = None) -> Preference:
    cells = read_cells(place, row)
    if missing := [side for side in SIDES if side not in cells]:
        raise InputError(f"{place}: {missing[0]}: missing. The row has {', '.join(cells) or 'no keys'}.")
    chosen, rejected = (_read_side(f"{place}, {side}", cells, cells[side]) for side in SIDES)
    if type(chosen) is not type(rejected):
        raise InputError(f"{place}: one of chosen and rejected is text, and the other is messages.")
    if not chosen.prompt:  # it is what the two texts share, up to the end of a line
        shared = commonprefix([chosen.opening, rejected.opening])  # noqa: RUF071 (no paths)
        prompt = shared[: shared.rfind("\n") + 1 or shared.rfind(" ") + 1]
        chosen, rejected = (Passage(each.place, prompt, each.opening[len(prompt) :]) for each in (chosen, rejected))
    return Preference(chosen, rejected)


def read_to_learn(place: str, row: Any, only: str | None = None) -> Example:
    """A row for fine-tuning. A pair that has no other reply gives its chosen one."""
    keys = read_cells(place, row).keys()
    if not only and keys >= set(SIDES) and not keys & {"output", "completion", "messages"}:
        return read_preference(place, row).chosen
    return read_example(place, row, only)


def read_prompt(place: str, row: Any, only: str | None = None) -> Example:
    """A row or a pair whose prompt is to be answered, whatever its own reply is worth."""
    return read_example(place, row, only) if only else read_to_score(place, row)[0]


def read_to_score(place: str, row: Any, _only: str | None = None) -> list[Example]:
    """Both sides of a pair, or else the row as it would be read for fine-tuning."""
    if not read_cells(place, row).keys() & set(SIDES):
        return [read_example(place, row)]
    pair = read_preference(place, row)
    return [pair.chosen, pair.rejected]


def _read_side(place: str, cells: dict[str, Any], side: Any) -> Example:
    prompt = cells.get("prompt") or cells.get("conversations")
    shared = {key: cells[key] for key in ("system", "tools") if key in cells}
    if not (holds_messages(side) or isinstance(side, dict)):
        if cells.get("instruction"):
            return read_example(place, cells | {"output": side}, "alpaca")
        if not holds_messages(prompt):
            return read_example(place, {"prompt": prompt, "completion": side} if prompt else {"text": side})
        side = {"role": "assistant", "content": side}

    def read(messages: Any) -> Conversation:
        conversation = read_example(place, shared | {"messages": messages}, "messages")
        assert isinstance(conversation, Conversation)
        return conversation

    side = [side] if isinstance(side, dict) else side
    whole = read(side)
    if prompt and next((each["role"] for each in whole.messages if each["role"] != "system"), None) == "assistant":
        asked = prompt if holds_messages(prompt) else [{"role": "user", "content": prompt}]
        read(asked)  # names a fault in it
        whole = read([*from_json(asked), *from_json(side)])
    if whole.completion is None or not whole.asked:
        raise InputError(f"{place}: expected a prompt, and then a reply by the assistant.")
    return Conversation(place, whole.messages, (len(whole.messages) - 1,), whole.tools)
