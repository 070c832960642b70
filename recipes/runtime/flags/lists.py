"""Flags that take several texts, either one after another or as a list in brackets, as all other list flags do."""

import json
from collections.abc import Sequence
from contextlib import suppress

import yaml

from datamodules import InputError


def read_texts(values: Sequence[str] | None) -> list[str]:
    """Return typed texts.

    A lone JSON array of strings stands for its items, and anything else in brackets, such as [1, 2], is a text.
    """
    if values and len(values) == 1:
        with suppress(ValueError):
            if _is_list_of_texts(items := json.loads(values[0])):
                return list(items)
    return list(values or ())


def read_choices(values: Sequence[str] | None) -> list[str]:
    """Return the answers to pick from, typed as `a b`, `[a,b]` or `["a","b"]`. Each stays text: `yes` is no boolean."""
    choices = read_texts(values)
    joined = " ".join(choices)  # a shell splits [a, b] at the space
    if choices == list(values or ()) and joined.startswith("["):
        with suppress(yaml.YAMLError):
            if _is_list_of_texts(items := yaml.load(joined, yaml.BaseLoader)):
                choices = items
    choices = [choice.strip() for choice in choices]
    if values and (len(set(choices)) < 2 or not all(choices)):
        raise InputError(f"--choices needs two different answers or more, as in [lake,hill], but has {choices}.")
    return choices


def _is_list_of_texts(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, str) for item in value)
