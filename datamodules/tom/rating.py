"""Rating utterances without knowing their method: by a judge, or by people on a sheet."""

import csv
import io
import random
import re
from collections.abc import Sequence
from hashlib import sha256
from pathlib import Path

import yaml

from datamodules.client import Client, Unusable
from datamodules.errors import InputError
from datamodules.records import Files
from datamodules.tables import csv_rows, decode_text

RUBRICS = Path(__file__).with_name("rubrics.yaml")
TOP = 10
Spoken = tuple[str, str, str]  # a dialogue, who speaks next, and what they say
_REQUEST = "Here is a dialogue.\n\n{}\n{} says next:\n\n{}\n\n{}\nBegin your reply with one whole number from 0 to 10."
_SCORE = re.compile(r"\W*(?:(?:score|rating)\W+)?(10|\d)(?![\d.,]*\d)", re.IGNORECASE)
_SECOND_NUMBER = re.compile(
    r" ?(?:[-\u2013]|to|or) ?\d| ?(?:/|out of) ?(?!10\b)\d|(?<=1)[.)] .*\d"
)  # or a list's first item


def read_rubrics(path: str | None) -> dict[str, str]:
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
    """From 0 to 1."""
    return judge.ask(_REQUEST.format(*spoken, rubric), read_score)


def read_score(verdict: str) -> float:
    found = _SCORE.match(verdict)
    if not found or verdict.lstrip().startswith("-") or _SECOND_NUMBER.match(verdict, found.end()):
        raise Unusable("no_score")
    return int(found[1]) / TOP


def sheet_id(spoken: Spoken) -> str:
    """It tells nothing of the method, and a spreadsheet does not take it for a number."""
    return f"u{sha256(repr(spoken).encode()).hexdigest()[:10]}"


def write_sheet(utterances: Sequence[Spoken], rubrics: Sequence[str]) -> str:
    """Those on one dialogue stand together, in random order. A cell that could pass for a formula gets a quote."""
    distinct, text = sorted(set(utterances)), io.StringIO()
    shuffled = sorted(random.Random(0).sample(distinct, len(distinct)), key=lambda each: each[:2])
    writer = csv.writer(text)
    writer.writerow(["id", "dialogue", "speaker", "utterance", *rubrics])
    for each in shuffled:
        writer.writerow(
            [sheet_id(each), *(re.sub(r"^(?=\s*[=+@-])", "'", cell) for cell in each), *[""] * len(rubrics)]
        )
    return f"\ufeff{text.getvalue()}"


def read_sheet(path: str, known: set[str], rubrics: Sequence[str]) -> dict[tuple[str, str], list[float]]:
    """By id and rubric, from 0 to 1. An empty cell is unrated, and an id may recur, for several raters."""
    file, ratings = Path(path).expanduser(), dict[tuple[str, str], list[float]]()
    for place, row in csv_rows(Files().read(file), str(file)):
        if (name := row.get("id", "").strip().lower()) not in known:
            raise InputError(f"{place}: the id {name!r} is not on this study's sheet.")
        for rubric in (each for each in rubrics if row.get(each, "").strip()):
            cell = row[rubric].strip().replace(",", ".")
            if not re.fullmatch(r"\d+(\.\d*)?", cell) or float(cell) > TOP:
                raise InputError(f"{place}: {rubric} is {row[rubric]!r}. Give a number from 0 to {TOP}.")
            ratings.setdefault((name, rubric), []).append(float(cell) / TOP)
    if not ratings:
        raise InputError(f"{file} has no rating under {', '.join(rubrics)}.")
    return ratings
