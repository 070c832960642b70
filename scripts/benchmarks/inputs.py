"""Find the public data that the benchmarks run on."""

import os
from collections.abc import Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from datamodules import InputError
from datamodules.records import Files
from datamodules.text import Conversation
from datamodules.text.reading import read_examples

INSTRUCTIONS = "preferences/instruction-data-with-preference.json"


def read_instructions(path: str | None) -> list[Conversation]:
    """Read the instructions in `path`, or without one, Raschka's from the folder of public data."""
    path = path or find_public_file(INSTRUCTIONS)
    if not path:
        raise InputError("Pass --path a file of instructions.")
    return read_examples(Files(), path)


def cut_into_pieces(examples: list[Conversation], tokenizer: Any, lengths: Sequence[int]) -> list[str]:
    """Join the examples' texts, and cut from them one piece after another, of these lengths in tokens."""
    ids = tokenizer.encode(" ".join(text for example in examples for text in example.texts), verbose=False)
    stream = cycle(ids)  # in case the file is short
    return [tokenizer.decode(list(islice(stream, length))) for length in lengths]


def find_public_file(name: str) -> str | None:
    """Return the path of `name` in the folder that GLASSFIT_TEST_DATA names, or None if it is not there.

    Without that variable the folder is `shared/data` beside the checkout.
    """
    beside_checkout = Path(__file__).parents[3] / "shared" / "data"
    path = Path(os.environ.get("GLASSFIT_TEST_DATA", beside_checkout), name)
    return str(path) if path.exists() else None
