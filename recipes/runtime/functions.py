"""Subcommands that are typed functions, and their flags."""

import argparse
import gc
import json
import re
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, get_type_hints

from datamodules.errors import InputError, settings_spelled
from recipes.runtime.arguments import find_preset, find_presets, flatten, in_full
from recipes.runtime.brought_flags import complete_function_arguments
from recipes.runtime.flags import refuse_unused_flags, typed_names
from recipes.runtime.flags.command import Command, Unused
from recipes.runtime.flags.spelling import as_flag
from recipes.runtime.parser import Parser
from recipes.runtime.run_folder import RunFolder
from recipes.runtime.runs import LongRun
from recipes.runtime.terminal import plain_terminal

# A model that runs outside a trainer makes its own batches. Its flags for them answer to the names that `fit` has.
_SIZES = ("batch_size", "max_length", "max_new_tokens")


@dataclass
class FlagsOf:
    """In `Annotated[Any, FlagsOf(kind)]`: the arguments of a class, which the function builds itself."""

    kind: type
    without: tuple[str, ...] = ()
    defaults: dict[str, Any] = field(default_factory=dict)


class Commands:
    """The command line of a recipe whose subcommands are typed functions."""

    recipe: ClassVar[str]
    data_recipe: ClassVar[str | None] = None  # another recipe, whose data flags its functions take
    examples: ClassVar[dict[str, str]] = {}  # by subcommand, the flags of the example in its help

    @staticmethod
    def unused_flags(command: Command) -> Iterable[Unused]:
        """Return the recipe's own rules on which flags this command would not read."""
        return ()

    @classmethod
    def example(cls, subcommand: str) -> str:
        """Return the command with which a subcommand's help opens."""
        return f"python -m recipes.{cls.recipe} {subcommand} {cls.examples.get(subcommand, '')}".strip()

    @classmethod
    def overview(cls) -> str:
        """Return the text with which the recipe's own help opens: its purpose, and a first command."""
        first = next(iter(cls.examples or cls.functions()), "")
        return f"{cls.__doc__ or ''} To begin: {cls.example(first)}"

    @classmethod
    def functions(cls) -> dict[str, Callable[..., None]]:
        """Return the subcommands that are typed functions, by name."""
        return {}

    @classmethod
    def main(cls, arguments: list[str] | None = None) -> None:
        """Run any subcommand, and end a user's mistake in one line."""
        if not gc.isenabled():
            gc.freeze()
            gc.enable()
        with plain_terminal():
            cls.call(sys.argv[1:] if arguments is None else arguments)

    @classmethod
    @settings_spelled(as_flag)
    def call(cls, arguments: list[str]) -> None:
        if arguments and re.match(r"--(\w+\.|run_dir|preset)", arguments[0]):
            raise InputError(f"A subcommand must come before {arguments[0]}. --help lists them.")
        if arguments and (function := cls.functions().get(arguments[0])):
            parsed = cls.parse_call(arguments[0], arguments[1:])
            try:
                function(**parsed)
            finally:
                if "run" in parsed:  # so that this process can start it again after an error
                    parsed["run"].folder.release()
        else:
            cls.call_other(arguments)

    @classmethod
    def call_other(cls, arguments: list[str]) -> None:
        """Handle arguments that name no function, which here are only --help or a mistake."""
        parser = Parser(prog=f"python -m recipes.{cls.recipe}", description=cls.overview())
        cls.list_functions(parser.add_subcommands())
        parser.remember_as("")
        parser.parse_args(arguments)

    @classmethod
    def list_functions(cls, subcommands: Any) -> None:
        for name, function in cls.functions().items():
            subcommands.add_subcommand(name, Parser(), help=_purpose(function))

    @classmethod
    def parse_call(cls, name: str, arguments: list[str]) -> dict[str, Any]:
        """Return a function's arguments. A list named `fit` takes all other flags, with or without `fit.` before."""
        function, _ = _unwrap(cls.functions()[name])
        hints = get_type_hints(function)
        parser = cls._function_parser(name)
        passes_flags_on = hints.get("fit") == list[str] | None
        is_only_command = name == cls.recipe  # which is not typed
        parser.remember_as("" if is_only_command else name, takes_other_flags=passes_flags_on)
        finder = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        finder.add_argument("--run_dir")
        if passes_flags_on and not {"-h", "--help"} & set(arguments):
            folder_flags, passed = finder.parse_known_args(
                [re.sub(r"^--fit\.", "--", argument) for argument in arguments]
            )
            own_flags = {f"--{parameter}" for parameter in hints.keys() - {"run", "fit", "return"}}
            arguments = [f"--run_dir={folder_flags.run_dir}"] * bool(folder_flags.run_dir)
            arguments += _gather_for_fit(passed, own_flags)
        if not (kind := hints.get("run")):
            return _instantiate(parser, cls._parse_flags(name, parser, arguments))

        finder.add_argument("--preset")
        typed_flags, _ = finder.parse_known_args(arguments)
        folder = RunFolder.new(typed_flags.run_dir, cls.recipe)
        files: list[Path | str] = (
            [cls.adapt_preset(find_preset(cls.recipe, typed_flags.preset), parser)] if typed_flags.preset else []
        )
        if resumes := issubclass(kind, LongRun) and folder.holds(cls.recipe, name):
            files.insert(0, folder.path / "config.yaml")
        arguments = [*(f"--config={file}" for file in files), *arguments]
        arguments = complete_function_arguments(cls.data_recipe or cls.recipe, parser, arguments)
        settings = cls._parse_flags(name, parser, arguments)
        if not resumes:
            folder.require_empty()
        for key in ("run_dir", "preset"):
            settings.pop(key)
        config = parser.dump(_absolute(settings), skip_validation=True)
        typed = () if resumes else typed_names(parser, arguments)
        run = kind(folder, cls.recipe, name, config, settings.pop("seed_everything"), typed)
        return {"run": run} | _instantiate(parser, settings)

    @classmethod
    def adapt_preset(cls, path: Path, parser: Parser) -> Path | str:
        """Return what a function's `--config` takes for this preset."""
        return path

    @classmethod
    def _parse_flags(cls, name: str, parser: Parser, arguments: list[str]) -> Any:
        settings = parser.parse_args(arguments)
        refuse_unused_flags(cls.unused_flags, name, parser, arguments, settings)
        return settings

    @classmethod
    def _function_parser(cls, name: str) -> Parser:
        function, given = _unwrap(cls.functions()[name])
        parser = Parser(prog=f"python -m recipes.{cls.recipe} {name}", description=_purpose(function))
        parser.example = cls.example(name)
        parser.add_argument("--config", action="config", help="A configuration file, such as a run's config.yaml.")
        if "run" in get_type_hints(function):
            presets = ", ".join(find_presets(cls.recipe)) or "there is none"
            parser.add_argument(
                "--run_dir", type=str | None, help="Where everything goes. By default, new under runs/."
            )
            parser.add_argument("--preset", type=str | None, help=f"Start from a shipped configuration: {presets}.")
            parser.add_argument("--seed_everything", type=int, default=0, help="Seeds what the data's seed does not.")
        hints = get_type_hints(function, include_extras=True)
        groups = {
            name: metadata[0] for name, hint in hints.items() if (metadata := getattr(hint, "__metadata__", None))
        }
        for group, flags in groups.items():
            parser.add_class_arguments(flags.kind, group, skip={"chat", *flags.without}, instantiate=False)
            parser.set_defaults({f"{group}.{key}": value for key, value in flags.defaults.items()})
        skip: set[str | int] = {"run", given, *groups}
        parser.add_function_arguments(function, as_group=False, skip=skip - {0})
        for flag in _SIZES:
            parser.add_alias(f"--data.{flag}", f"--model.{flag}")
        return parser


def _gather_for_fit(arguments: list[str], own_flags: set[str]) -> list[str]:
    """Gather the flags that go to `fit` into one list, each as --name=value.

    A study's `own_flags` and its own config.yaml stay with the study.
    """
    joined: list[str] = []
    for argument in arguments:
        joined += [
            f"{joined.pop()}={argument}"
            if joined and "=" not in joined[-1] and not argument.startswith("--")
            else argument
        ]
    study_flags = []
    passed = []
    for flag, sign, value in (word.partition("=") for word in joined):
        if flag == "--print_config":
            study_flags.append(flag)
        elif flag in own_flags:
            study_flags.append(f"{flag}{sign}{value}")
        elif (
            flag == "--config"
            and (Path(value).parent / "run.json").is_file()
            and "\nfit:" in Path(value).read_text("utf-8")
        ):
            study_flags.append(f"{flag}={value}")
        else:
            passed.append(f"{flag}{sign}{in_full(flag, value)}")
    return study_flags + [
        f"--fit={json.dumps(sorted(passed, key=lambda passed_flag: passed_flag.partition('=')[0]))}"
    ] * bool(passed)


def _absolute(settings: Any) -> Any:
    """Make all paths absolute, so that the run repeats or resumes from any working folder."""
    for key, value in settings.items():
        settings[key] = (
            {name: in_full(name, inner) for name, inner in flatten(value)}
            if isinstance(value, dict)
            else in_full(key, value)
        )
    return settings


def _instantiate(parser: Parser, settings: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(parser.instantiate(settings)).items() if name != "config"}


def _unwrap(function: Callable) -> tuple[Callable, int]:
    """Return the function behind a `partial`, and how many of its arguments are given already."""
    return (function.func, len(function.args)) if isinstance(function, partial) else (function, 0)


def _purpose(function: Callable) -> str:
    return (_unwrap(function)[0].__doc__ or "").partition("\n")[0]
