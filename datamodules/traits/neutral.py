"""The built-in neutral prompts and passages, or a user's own in their place."""

from functools import cache
from importlib import resources
from typing import Any

import yaml

from datamodules.records import Files
from datamodules.splits import Split
from datamodules.text import Conversation, Example, Passage
from datamodules.text.purposes import read_prompt, read_to_learn
from datamodules.text.reading import read_examples


def neutral_prompts(split: Split, path: str | None = None, files: Files | None = None) -> list[Example]:
    """Return the prompts of a file, or without one a split of the built-in ones. Those of `train` have replies."""
    if path:
        return read_examples(files or Files(), path, read=read_prompt)
    prompts: list[Example] = []
    entries = _built_in()[split]
    replies = entries if isinstance(entries, dict) else dict.fromkeys(entries)
    for number, (request, reply) in enumerate(replies.items(), 1):
        prompt = Conversation(f"built-in prompt {number}", [{"role": "user", "content": request}], ())
        prompts.append(prompt.with_reply(reply) if reply else prompt)
    return prompts


def neutral_passages(path: str | None = None, files: Files | None = None) -> list[Example]:
    """Return the rows of a file, or without one the built-in passages of general text."""
    if path:
        return read_examples(files or Files(), path, read=read_to_learn)
    return [Passage(f"built-in passage {number}", "", text) for number, text in enumerate(_built_in()["passages"], 1)]


@cache
def _built_in() -> dict[str, Any]:
    return dict(yaml.safe_load((resources.files(__package__) / "neutral.yaml").read_bytes()))
