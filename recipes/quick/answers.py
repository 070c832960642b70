"""A parser's help and its flags' names, kept in the cache from one command for the next.

The flags come from signatures, which take seconds of imports to reach. So the first use of a subcommand stores what
its parser says, and that serves for as long as no source file changes and no package is installed or removed.
"""

import json
import os
import shutil
import site
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from datamodules.downloads import cache_folder
from datamodules.fingerprints import digest_of
from recipes.quick.hints import advise

_ROOT = Path(__file__).parents[2]
_PACKAGES = ("recipes", "callbacks", "modules", "datamodules")
_HELP_FLAGS = ("-h", "--help")
_HANDLED_ELSEWHERE = ("--local_rank", "--print_config")


@dataclass(frozen=True)
class _Slot:
    """Where one subcommand's answers are kept, and the state of the code that they must be of."""

    subcommand: str
    path: Path
    stamp: str


_unfilled: list[_Slot] = []  # that of this process's command, if it held nothing current


def answer_if_known(module: str, arguments: Sequence[str]) -> None:
    """Print the help or name a mistyped flag, and exit, if an earlier command has stored what that takes."""
    subcommand = arguments[0] if arguments and not arguments[0].startswith("-") else ""
    typed = list(arguments[bool(subcommand) :])
    slot = _find_slot(module, subcommand)
    stored = {}
    with suppress(OSError, ValueError):
        stored = json.loads(slot.path.read_bytes())
    if stored.get("stamp") != slot.stamp:
        _unfilled.append(slot)
    elif len(typed) == 1 and typed[0] in _HELP_FLAGS:
        print(stored["help"], end="")
        raise SystemExit(0)
    elif stored["flags"] and (unknown := _find_unknown(typed, stored["flags"])):
        advice = advise(unknown[0].partition("=")[0], stored["flags"])
        print(f"error: unrecognized arguments: {' '.join(unknown)}. {advice}", file=sys.stderr)
        raise SystemExit(2)


def remember(subcommand: str, format_help: Callable[[], str], flags: Sequence[str] = ()) -> None:
    """Store a parser's answers, if it is that of this process's command and they were not stored yet.

    Args:
        subcommand: Its name, or "" for the recipe's own parser.
        format_help: Returns its help.
        flags: All that it takes. Leave them out for a subcommand that passes other flags on.
    """
    if not (_unfilled and _unfilled[0].subcommand == subcommand):
        return
    slot = _unfilled.pop()
    staged = slot.path.with_suffix(f".{os.getpid()}.partial")
    with suppress(OSError):  # without a cache, commands are only slower
        slot.path.parent.mkdir(parents=True, exist_ok=True)
        staged.write_text(json.dumps({"stamp": slot.stamp, "help": format_help(), "flags": list(flags)}))
        staged.replace(slot.path)


def _find_slot(module: str, subcommand: str) -> _Slot:
    terminal = (shutil.get_terminal_size().columns, sys.stdout.isatty())
    name = _digest((sys.executable, str(_ROOT), os.environ.get("PYTHONPATH"), module, subcommand, terminal))
    files = [path for package in _PACKAGES for path in (_ROOT / package).rglob("*")]
    sources = [path for path in files if path.suffix in (".py", ".yaml")]
    installed = [Path(folder) for folder in (*site.getsitepackages(), site.getusersitepackages())]
    states = [(str(path), path.stat().st_mtime_ns) for path in (*sorted(sources), *installed) if path.exists()]
    return _Slot(subcommand, cache_folder() / "help" / f"{name}.json", _digest(states))


def _digest(value: object) -> str:
    return digest_of(value)[:32]


def _find_unknown(arguments: list[str], flags: list[str]) -> list[str]:
    """Return the flags that the parser is sure to refuse, with their values. With any request for help, none."""
    if "--" in arguments or any(argument in _HELP_FLAGS or ".help" in argument for argument in arguments):
        return []
    unknown = []
    for place, argument in enumerate(arguments):
        if argument.startswith("--") and " " not in argument and not _may_be_known(argument.partition("=")[0], flags):
            unknown += [argument, *takewhile(lambda value: not value.startswith("--"), arguments[place + 1 :])]
    return unknown


def _may_be_known(typed: str, flags: list[str]) -> bool:
    """Return whether this is a flag, the start of one, or a key inside one that takes a mapping or a class."""
    name = typed.removesuffix("+")
    if any(flag.startswith(name) for flag in (*flags, *_HANDLED_ELSEWHERE)):
        return True
    outer_flags = [flag for flag in flags if name.startswith((f"{flag}.", f"{flag}+"))]
    return any(not _is_group(flag, flags) for flag in outer_flags)


def _is_group(flag: str, flags: list[str]) -> bool:
    return any(other.startswith(f"{flag}.") for other in flags)
