"""What the rules on unused flags know of a command, and what they say about it."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any


@dataclass(frozen=True)
class Command:
    """A subcommand with all its settings, whether typed, from a configuration or by default."""

    recipe: str
    name: str
    settings: dict[str, Any]  # by dotted name

    def __getitem__(self, flag: str) -> Any:
        """Return a flag's value, or None if this subcommand does not have it."""
        return self.settings.get(flag)

    def has(self, flag: str) -> bool:
        return flag in self.settings

    def is_one_of(self, recipe: str, *names: str) -> bool:
        return self.recipe == recipe and self.name in names

    def monitors(self, monitor: str) -> bool:
        """Return whether `curvature` or `probes` is on."""
        return bool(self[f"{monitor}.every_n_steps"] or self[f"{monitor}.time_budget"])


@dataclass(frozen=True)
class Unused:
    """Flags that nothing would read.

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
