"""`--prompt` and `--system`, with which `predict` replies to text that is typed on the command line."""

from typing import Any

from lightning.pytorch.cli import LightningArgumentParser

from datamodules import InputError
from datamodules.text import Conversation, Example
from recipes.runtime.flags import read_texts


def add_prompt_arguments(parser: LightningArgumentParser) -> None:
    """Add the two flags to the parser of `predict`."""
    parser.add_argument("--prompt", type=str, nargs="+", help="A user's message to reply to, or several.")
    parser.add_argument("--system", type=str, help="A system message to put before each.")


def typed_prompts(settings: Any) -> list[Example] | None:
    """Return a conversation for each `--prompt`, or None if there is none."""
    prompts = read_texts(settings.prompt)
    if not all(prompt.strip() for prompt in prompts) or (settings.system and not prompts):
        raise InputError("Give --prompt some text to reply to.")
    opening = [{"role": "system", "content": settings.system}] if settings.system else []
    return [Conversation("--prompt", [*opening, {"role": "user", "content": text}], ()) for text in prompts] or None
