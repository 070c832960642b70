"""Refusing a typed flag that would have no effect.

A configuration file, a preset or a run's stored settings describe a whole run, of which each subcommand reads its part.
So only what is typed on the command line is checked.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import yaml
from jsonargparse import ArgumentParser, Namespace

from datamodules import InputError
from recipes.runtime.flags.command import Command, Rules
from recipes.runtime.flags.data_rules import unused_data_flags
from recipes.runtime.flags.training_rules import unused_training_flags

_IN_STUDY = "GLASSFIT_STUDY_STAGE"


@dataclass
class _Typed:
    """One flag on the command line."""

    name: str
    words: list[str]  # the flag as typed, and its values


def refuse_unused_flags(
    rules: Rules, subcommand: str, parser: ArgumentParser, arguments: Sequence[str], settings: Namespace
) -> None:
    """Raise an `InputError` for the first flag in `arguments` that nothing would read.

    Args:
        rules: The recipe's own rules.
        subcommand: The subcommand's name.
        parser: The subcommand's own parser.
        arguments: All that follows the subcommand's name, with any configuration as --config.
        settings: What the parser made of them.
    """
    if not os.environ.get(_IN_STUDY):
        check_command(Command(subcommand, dict(settings.items()), rules), parser, arguments)


def check_command(command: Command, parser: ArgumentParser, arguments: Sequence[str]) -> None:
    """Refuse the first typed flag that the command would not read, unless it repeats a configuration."""
    typed = _split_flags(parser, arguments)
    for flag in typed:
        for name in _settings_named(flag, command):
            reason = why_unused(command, name)
            if reason and not _repeats_configuration(parser, typed, flag, name, command):
                raise InputError(f"--{name} has no effect here: {reason}.")


def typed_names(parser: ArgumentParser, arguments: Sequence[str]) -> tuple[str, ...]:
    """Return the full names of the flags in `arguments`."""
    return tuple(flag.name for flag in _split_flags(parser, arguments))


def refuse_unused_in_stage(stage: Command, typed: Iterable[str], prefix: str = "") -> None:
    """Refuse the first of a study's `typed` flags that has this stage's `prefix`, and that it would not read."""
    for name in typed:
        if name.startswith(prefix) and (reason := why_unused(stage, name.removeprefix(prefix))):
            raise InputError(f"--{name} has no effect here: {reason}.")


def why_unused(command: Command, flag: str) -> str | None:
    """Return the reason why the command would not read the flag, or None if it would."""
    if flag.endswith(".every_n_steps") and command[flag] == 0:
        return None  # to turn off what is off gives what was asked for
    rules = (*command.recipe_rules(command), *unused_training_flags(command), *unused_data_flags(command))
    return next((rule.reason for rule in rules if rule.covers(flag)), None) or None


@contextmanager
def flags_from_a_study() -> Iterator[None]:
    """Keep processes that start inside the context from refusing unused flags.

    A study gives all its arms the same, and each reads some.
    """
    os.environ[_IN_STUDY] = "1"
    try:
        yield
    finally:
        os.environ.pop(_IN_STUDY, None)


def _split_flags(parser: ArgumentParser, arguments: Sequence[str]) -> list[_Typed]:
    """Return each flag under its full name, though it be typed as an alias or cut short."""
    actions = parser._option_string_actions
    typed: list[_Typed] = []
    for word in arguments:
        option = word.partition("=")[0]
        if option.startswith("--") and " " not in option:
            meant = [option] if option in actions else [known for known in actions if known.startswith(option)]
            typed.append(_Typed(actions[meant[0]].dest if meant else option.removeprefix("--"), [word]))
        elif typed:
            typed[-1].words.append(word)
    return typed


def _settings_named(flag: _Typed, command: Command) -> list[str]:
    """Return the flag's own name, or for a group typed as in --data '{seed: 1}', the names within it."""
    if not any(name.startswith(f"{flag.name}.") for name in command.settings):
        return [flag.name]
    value = flag.words[0].partition("=")[2] or " ".join(flag.words[1:])
    within = yaml.safe_load(value) if value.lstrip().startswith("{") else {}
    return [f"{flag.name}.{name}" for name in within]


def _repeats_configuration(
    parser: ArgumentParser, typed: list[_Typed], flag: _Typed, name: str, command: Command
) -> bool:
    """Return whether a configuration has this value already, as when `test` repeats the flags of `fit`."""
    if not any(other.name == "config" for other in typed):
        return False
    others = [word for other in typed if other.name != flag.name for word in other.words]
    return bool(parser.parse_args(others).get(name) == command[name])
