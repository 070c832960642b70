"""A labelled file: rows in any fine-tuning format, with labels and groups for probes."""

import json
import re
from contextlib import suppress
from typing import Any

from pydantic import AliasChoices, ConfigDict, Field

from datamodules.errors import InputError
from datamodules.locations import read_rows
from datamodules.probing import ProbeSet
from datamodules.records import Files, Record, check_row
from datamodules.sft.encoding import Encoder
from datamodules.sft.example import Example
from datamodules.sft.formats import read_example

_LABEL = re.compile(r"labels?(?:[ _-]+(.+))?")
_MISSING = {"", "nan", "na", "n/a", "#n/a", "null"}


class _Labelled(Record):
    model_config = ConfigDict(extra="allow")

    group: Any = Field(None, validation_alias=AliasChoices("group", "group_id"))

    def classes(self, place: str) -> dict[str, Any]:
        given: dict[str, Any] = {}
        for key, cell in (self.model_extra or {}).items():
            if column := _LABEL.fullmatch(key):
                with suppress(ValueError):  # a table holds an object as JSON in a cell
                    cell = json.loads(cell) if isinstance(cell, str) and cell.lstrip()[:1] == "{" else cell
                given |= cell if isinstance(cell, dict) else {column[1] or "label": cell}
        if nested := [name for name, cell in given.items() if isinstance(cell, list | dict)]:
            raise InputError(f"{place}: {nested[0]} must be one class. Give several as label_<name>.")
        return {name.strip().lower(): value for name, cell in given.items() if (value := _value(cell)) is not None}


def _value(cell: Any) -> str | float | None:
    """The same for `true` in JSON as for TRUE in a spreadsheet, and for 7 as for "7.0"."""
    text = "" if cell is None else str(cell).strip().lower()
    if re.fullmatch(r"-?\d+(\.0*)?", text):
        return int(text.partition(".")[0])
    if re.fullmatch(r"-?\d*\.?\d+(e[-+]\d+)?", text):
        return int(float(text)) if float(text).is_integer() else float(text)
    return None if text in _MISSING else text


def read_probe_set(files: Files, location: str, encoder: Encoder, max_length: int) -> ProbeSet:
    """Each row is read at its last token: the one that ends its reply, or with none, the one before a reply."""
    examples, classes, groups = [], [], []
    for place, row in read_rows(files, location):
        examples.append(example := read_example(place, row))
        labelled = check_row(place, row, _Labelled)
        classes.append(labelled.classes(place))
        groups.append(example.opening if (group := _value(labelled.group)) is None else group)
    if not any(classes):
        raise InputError(f"{location} has no labels. Give its rows a `label`, or several as `label_<name>`.")
    return ProbeSet(
        examples=[_encode(each, encoder, max_length) for each in examples],
        labels={name: [each.get(name) for each in classes] for name in sorted(set().union(*classes))},
        groups=groups,
        texts=["\n".join(each.texts) for each in examples],
    )


def _encode(example: Example, encoder: Encoder, max_length: int) -> list[int]:
    replied = example.prompt and example.completion
    ids = next(encoder.encode([example])).ids.tolist() if replied else next(encoder.encode_prompts([example]))
    if len(ids) > max_length:
        raise InputError(f"{example.place}: {len(ids)} tokens, and the limit is {max_length}. Raise --data.max_length.")
    return list(ids)
