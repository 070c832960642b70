"""A labelled file: rows in any fine-tuning format, with labels and groups for probes."""

from typing import Any

from pydantic import ConfigDict, Field

from datamodules.errors import InputError
from datamodules.probing import ProbeSet
from datamodules.records import Files, Record, check_row
from datamodules.sft.encoding import Encoder
from datamodules.sft.example import Example
from datamodules.sft.formats import read_example
from datamodules.sft.reading import read_rows


class _Labelled(Record):
    model_config = ConfigDict(extra="allow")

    labels: dict[str, Any] = Field(default_factory=dict)
    group: str = ""

    def classes(self, place: str) -> dict[str, str]:
        """As text, so that `true` in JSON and TRUE in a spreadsheet are one class."""
        columns = {key: cell for key, cell in (self.model_extra or {}).items() if key.partition("_")[0] == "label"}
        given = {key.removeprefix("label_"): cell for key, cell in columns.items()} | self.labels
        if nested := [name for name, cell in given.items() if isinstance(cell, list | dict)]:
            raise InputError(f"{place}: {nested[0]} must be one class. Give several as label_<name>.")
        texts = {name: str(cell).strip().lower().removesuffix(".0") for name, cell in given.items() if cell is not None}
        return {name.strip().lower(): text for name, text in texts.items() if text not in ("", "nan")}


def read_probe_set(files: Files, location: str, encoder: Encoder, max_length: int) -> ProbeSet:
    """Each row is read at its last token: that of its reply if it has one, and else the one that a reply follows."""
    examples, classes, groups = [], [], []
    for place, row in read_rows(files, location):
        examples.append(example := read_example(place, row))
        labelled = check_row(place, row, _Labelled)
        classes.append(labelled.classes(place))
        groups.append(labelled.group or example.opening)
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
