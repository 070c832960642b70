"""Reward functions, which other processes name as tests.rewards:<name>."""

import os
from pathlib import Path


def spaces(prompts, completions):
    return [text.count(" ") for text in completions]


async def commas(completions, **columns):
    """It has TRL's signature, and so gets messages for conversations."""
    return [message["content"].count(",") for [message] in completions]


def characters(prompts, completions):
    return list(map(len, completions))


def one_row_raises(prompts, completions, poisoned):
    return [1 / 0 if bad else len(text) for text, bad in zip(completions, poisoned, strict=True)]


def late_nan(prompts, completions):
    """Fine until the file named by LATE_NAN exists."""
    return [float("nan")] * len(prompts) if Path(os.environ["LATE_NAN"]).exists() else spaces(prompts, completions)


def zaps(text, row):
    return "ZAP" in text
