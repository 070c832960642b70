"""Rating utterances without knowing their method: by a judge, or by people on a sheet."""

import csv
import io
import random
import re
from collections.abc import Sequence
from pathlib import Path

import yaml

from datamodules.client import Client, read_score
from datamodules.client.verdicts import TOP_SCORE
from datamodules.errors import InputError
from datamodules.fingerprints import digest_of
from datamodules.labels import read_label
from datamodules.records import Files
from datamodules.rows import require_columns
from datamodules.tables import csv_rows, decode_text

RUBRICS = Path(__file__).with_name("rubrics.yaml")
Spoken = tuple[str, str, str]  # a dialogue, who speaks next, and what they say
_COLUMNS = ("id", "dialogue", "speaker", "utterance")
_REQUEST = "Here is a dialogue.\n\n{}\n{} says next:\n\n{}\n\n{}\nBegin your reply with one whole number from 0 to 10."


def read_rubrics(path: str | None) -> dict[str, str]:
    """Read a YAML file of each score's name and rubric, or without a path return the shipped ones."""
    file = Path(path).expanduser() if path else RUBRICS
    try:
        rubrics = yaml.safe_load(decode_text(Files().read(file), str(file)))
    except yaml.YAMLError as error:
        raise InputError(f"{file} is not valid YAML: {' '.join(str(error).split())}") from error
    pairs = rubrics.items() if isinstance(rubrics, dict) else ()
    if not pairs or not all(re.fullmatch(r"\w+", str(name)) and isinstance(text, str) for name, text in pairs):
        raise InputError(f"{file} must give each score's name, in one word, and its rubric, as {RUBRICS} does.")
    return {str(name).lower(): text for name, text in pairs}


def judge_utterance(judge: Client, rubric: str, spoken: Spoken) -> float:
    """Return a judge's score for an utterance, from 0 to 1."""
    return judge.ask(_REQUEST.format(*spoken, rubric), read_score)


def sheet_id(spoken: Spoken) -> str:
    """Return an utterance's id on the rating sheet.

    It tells nothing of the method, and a spreadsheet does not take it for a number.
    """
    return f"u{digest_of(spoken)[:10]}"


def write_sheet(utterances: Sequence[Spoken], rubrics: Sequence[str]) -> str:
    """Write the CSV on which people rate utterances.

    Those on one dialogue stand together, in random order. A cell that could pass for a formula gets a quote.
    """
    distinct = sorted(set(utterances))
    text = io.StringIO()
    shuffled = sorted(random.Random(0).sample(distinct, len(distinct)), key=lambda utterance: utterance[:2])
    writer = csv.writer(text)
    writer.writerow([*_COLUMNS, *rubrics])
    for spoken in shuffled:
        writer.writerow(
            [sheet_id(spoken), *(re.sub(r"^(?=\s*[=+@-])", "'", cell) for cell in spoken), *[""] * len(rubrics)]
        )
    return f"\ufeff{text.getvalue()}"


def read_sheet(path: str, known: set[str], rubrics: Sequence[str]) -> dict[tuple[str, str], list[float]]:
    """Read a filled-in sheet's ratings by id and rubric, scaled from 0 to 1.

    An empty cell is unrated, and an id may recur, for several raters.
    """
    files = Files()
    file = Path(path).expanduser()
    ratings: dict[tuple[str, str], list[float]] = {}
    unused: dict[str, None] = {}
    for place, row in csv_rows(files.read(file), str(file)):
        require_columns(place, row, ["id", *rubrics])
        unused |= {column: None for column in row if column not in (*_COLUMNS, *rubrics) and row[column].strip()}
        if (name := row["id"].strip().lower()) not in known:
            raise InputError(f"{place}: the id {name!r} is not on this study's sheet.")
        for rubric in rubrics:
            rating = read_label(place, rubric, row[rubric].replace(",", "."))
            if rating is None:
                continue
            if isinstance(rating, str) or not 0 <= rating <= TOP_SCORE:
                raise InputError(f"{place}: {rubric} is {row[rubric]!r}. Give a number from 0 to {TOP_SCORE}.")
            ratings.setdefault((name, rubric), []).append(rating / TOP_SCORE)
    if not ratings:
        raise InputError(f"{file} has no rating under {', '.join(rubrics)}.")
    files.report(str(file), list(unused))
    return ratings
