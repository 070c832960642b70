"""What the rules on unused flags know of a command, and what they say about it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any


@dataclass(frozen=True)
class Command:
    """A subcommand with all its settings, whether typed, from a configuration or by default."""

    name: str
    settings: dict[str, Any]  # by dotted name
    recipe_rules: "Rules"  # these come before the rules that all recipes share

    def __getitem__(self, flag: str) -> Any:
        """Return a flag's value, or None if this subcommand does not have it."""
        return self.settings.get(flag)

    def has(self, flag: str) -> bool:
        return flag in self.settings

    def monitors(self, monitor: str) -> bool:
        """Return whether a monitor such as `curvature` is on."""
        return bool(self[f"{monitor}.every_n_steps"] or self[f"{monitor}.time_budget"])


@dataclass(frozen=True)
class Unused:
    """A rule that names flags which nothing would read.

    Args:
        flags: Their names, between spaces. A name may hold the wildcard *.
        reason: Why, and if need be what to do instead.
        besides: Names that the wildcards should pass over.
    """

    flags: str
    reason: str
    besides: str = ""

    def covers(self, flag: str) -> bool:
        return flag not in self.besides.split() and any(fnmatchcase(flag, pattern) for pattern in self.flags.split())


def read_after_all(flags: str) -> Unused:
    """Return a recipe's exception to the shared rules: it does read these flags."""
    return Unused(flags, reason="")


def only_for_training(flags: str, command: Command) -> Unused:
    """Return the rule for flags that only `fit` reads, in another subcommand."""
    return Unused(flags, f"it is for training, and `{command.name}` does not train")


Rules = Callable[[Command], Iterable[Unused]]
