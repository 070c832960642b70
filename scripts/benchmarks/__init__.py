"""One module per benchmark, and the references that they are timed against."""

import os
from pathlib import Path

from datamodules import InputError
from datamodules.records import Files
from datamodules.text import Conversation
from datamodules.text.reading import read_examples


def instructions(path: str | None) -> list[Conversation]:
    """By default the preferences set."""
    if not (path := path or public_file("preferences/instruction-data-with-preference.json")):
        raise InputError("Pass --path a file of instructions.")
    return read_examples(Files(), path)


def public_file(name: str) -> str | None:
    """Its path under GLASSFIT_TEST_DATA or ../shared/data, if it is there."""
    path = Path(os.environ.get("GLASSFIT_TEST_DATA", Path(__file__).parents[3] / "shared" / "data"), name)
    return str(path) if path.exists() else None
