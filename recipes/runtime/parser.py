"""The argument parser: a help text that begins with what most users need, and one line for a mistaken flag."""

import argparse
import re
import textwrap
from collections.abc import Iterator
from typing import Any, NoReturn

from lightning.pytorch.cli import LightningArgumentParser

from datamodules import InputError
from recipes.quick.answers import remember
from recipes.quick.hints import COMMON_FLAGS, TRAINING_FLAGS, advise

_UNKNOWN_NAME = re.compile(r"(?:[Uu]nrecognized arguments?: --|does not accept (?:option|nested key) ')([\w.\-]+)")


class Parser(LightningArgumentParser):
    """A parser that raises `InputError` for a mistake.

    Attributes:
        example: A command with which a subcommand's help opens. Without one, the help is argparse's.
        trains: Whether the help's short list includes the flags for training.
    """

    example = ""
    trains = False

    def add_alias(self, alias: str, flag: str) -> None:
        """Make `alias` another name for `flag`, unless the parser lacks that flag or already has the alias."""
        actions = self._option_string_actions
        if flag in actions and alias not in actions:
            actions[alias] = actions[flag]
            actions[alias].option_strings = [alias, flag]

    def remember_as(self, subcommand: str, *, takes_other_flags: bool = False) -> None:
        """Have later commands answer for this parser before their imports. A recipe's own parser has the name ""."""
        checks_flags = subcommand and not takes_other_flags
        remember(subcommand, self.format_help, list(_flags_of(self)) if checks_flags else ())

    def format_help(self, formatter: argparse.HelpFormatter | None = None) -> str:
        if not self.example:
            return str(super().format_help())
        described = COMMON_FLAGS | (TRAINING_FLAGS if self.trains else {})
        common = {flag: purpose for flag, purpose in described.items() if flag in self._option_string_actions}
        width = max(map(len, common), default=0)
        lines = [f"  {flag:{width}}  {purpose}" for flag, purpose in common.items()]
        parts = [
            textwrap.fill(self.description or "", 100),
            f"Example:\n  {self.example}",
            "\n".join(["Common flags:", *lines]) if common else "",
            "All flags follow, by group. --print_config shows their values.",
            self._format_flags(),
        ]
        return "\n\n".join(filter(None, parts))

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        """Raise one line, without the usage text or the list of each type that a value failed to be."""
        lines = [line.strip() for line in message.splitlines()]
        causes = [line.removeprefix("- ") for line in lines[1:] if line.startswith("- ") and "NoneType" not in line]
        text = " ".join([lines[0], *(causes[:1] or lines[1:2])])
        text = re.sub(r'Parser key "([^"]+)":', r"--\1:", text).rstrip(".")
        unknown = _UNKNOWN_NAME.search(text)
        advice = advise(f"--{unknown[1]}", list(_flags_of(self))) if unknown else "See --help."
        if "Expected a <class 'list'>" in text:
            advice = "Put it in brackets, as in [a,b]."
        raise InputError(f"{text}. {advice}") from ex

    def _format_flags(self) -> str:
        """Return argparse's help without its usage and description."""
        usage = self.usage
        description = self.description
        self.usage = argparse.SUPPRESS
        self.description = None
        try:
            return str(super().format_help())
        finally:
            self.usage = usage
            self.description = description


def _flags_of(parser: Any) -> Iterator[str]:
    """Yield the flags of a parser and of its subcommands."""
    for action in parser._actions:
        yield from (flag for flag in action.option_strings if not flag.endswith(("+", ".help")))
        if isinstance(action, argparse._SubParsersAction):
            for subparser in action.choices.values():
                yield from _flags_of(subparser)
