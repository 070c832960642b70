"""A labelled file: rows in any fine-tuning format, with labels and groups for probes."""

import json
import re
from contextlib import suppress
from typing import Any

from datamodules.errors import InputError, setting
from datamodules.labels import Label, read_label, truth_of
from datamodules.probing import ProbeSet
from datamodules.records import Files
from datamodules.rows import Row
from datamodules.text.columns import ColumnFit, Columns
from datamodules.text.encoding import Encoder
from datamodules.text.example import Example
from datamodules.text.formats import read_example
from datamodules.text.reading import read_examples

_LABEL = re.compile(r"labels?(?:[ _-]+(.+))?")


def read_probe_set(
    files: Files,
    location: str,
    encoder: Encoder,
    max_length: int,
    columns: Columns | None = None,
    *,
    only_for_probes: bool = False,
) -> ProbeSet:
    """Read labelled rows to probe.

    Each row is read at its last token: the one that ends its reply, or with none, the one before a reply.

    `columns` is the training file's mapping. Only its renamings that fit this file apply, and none hides a label.
    With `only_for_probes` it is this file's own, and all of it must fit.
    """
    renamings = {
        name: source for name, source in (columns or {}).items() if only_for_probes or not _hides_label(name, source)
    }
    column_fit: ColumnFit = "required" if only_for_probes else "by_entry"
    rows = read_examples(files, location, read=_read_labelled, columns=renamings, column_fit=column_fit)
    examples = [example for example, _ in rows]
    classes = [labels for _, labels in rows]
    if not any(classes):
        raise InputError(f"{location} has no labels. Give its rows a `label`, or several as `label_<name>`.")
    names = sorted(set().union(*classes))
    return ProbeSet(
        examples=[encode_to_probe(example, encoder, max_length) for example in examples],
        labels={name: _merge_truth_values([labels.get(name) for labels in classes]) for name in names},
        groups=[example.group or example.opening for example in examples],
        texts=["\n".join(example.texts) for example in examples],
    )


def _hides_label(name: str, source: str | None) -> bool:
    return name.lower() == "desirable" or (source is None and bool(_LABEL.fullmatch(name.lower())))


def _read_labelled(place: str, row: Row, _only: str | None) -> tuple[Example, dict[str, Label]]:
    given: dict[str, Any] = {}
    for column in row:
        if match := _LABEL.fullmatch(column):
            cell = row.take(column)
            with suppress(ValueError):  # a table holds an object as JSON in a cell
                cell = json.loads(cell) if isinstance(cell, str) and cell.lstrip()[:1] == "{" else cell
            given |= cell if isinstance(cell, dict) else {match[1] or "label": cell}
    if nested := [name for name, cell in given.items() if isinstance(cell, list | dict)]:
        raise InputError(f"{place}: {nested[0]} must be one class. Give several as label_<name>.")
    labels = {name.strip().lower(): read_label(place, name, cell) for name, cell in given.items()}
    return read_example(place, row), {name: label for name, label in labels.items() if label is not None}


def _merge_truth_values(labels: list[Label | None]) -> list[Label | None]:
    """Make two classes of a column that spells true and false in several ways, such as TRUE, 1 and yes."""
    spellings = set(labels) - {None}
    truths = {truth_of(label) for label in spellings}
    if None in truths or len(truths) == len(spellings):
        return labels
    return [None if label is None else str(truth_of(label)).lower() for label in labels]


def encode_to_probe(example: Example, encoder: Encoder, max_length: int) -> list[int]:
    """Return an example's tokens, up to the one at which it is read."""
    replied = example.prompt and example.completion
    ids = next(encoder.encode([example])).ids.tolist() if replied else next(encoder.encode_prompts([example]))
    if len(ids) > max_length:
        raise InputError(
            f"{example.place}: {len(ids)} tokens, and the limit is {max_length}. Raise {setting('data.max_length')}."
        )
    return list(ids)
