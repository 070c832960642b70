"""Rewards for questions whose answer is a number, in a column `answer`."""

import re
from decimal import Decimal
from typing import Any

from datamodules.errors import InputError, setting

_NUMBER = re.compile(r"(?:(?<!\w)-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?")


def right_number(prompts: list[str], completions: list[str], answer: list[Any] | None = None) -> list[float]:
    """Give 1 to a reply that holds the answer in digits, and no other number."""
    return [float(found == {right}) for found, right in _compare(completions, answer)]


def mentions_number(prompts: list[str], completions: list[str], answer: list[Any] | None = None) -> list[float]:
    """Give 1 to a reply that holds the answer among any other numbers. A policy can cheat it by listing them all."""
    return [float(right in found) for found, right in _compare(completions, answer)]


def _compare(completions: list[str], answers: list[Any] | None) -> list[tuple[set[Decimal], Decimal]]:
    """Return the numbers in each reply, with its answer."""
    pairs = []
    for reply, answer in zip(completions, answers or [None] * len(completions), strict=True):
        text = str(answer).strip()
        if not _NUMBER.fullmatch(text):
            found = "none" if answer is None else repr(text[:40])
            fault = f"This reward needs a number in the column `answer`, and a row has {found}"
            raise InputError(f"{fault}. Name your own with {setting('model.reward', 'FILE.py:FUNCTION')}.")
        pairs.append((set(map(_as_number, _NUMBER.findall(reply))), _as_number(text)))
    return pairs


def _as_number(digits: str) -> Decimal:
    return Decimal(digits.replace(",", ""))
