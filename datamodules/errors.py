"""The error for a user's mistake, and how its message names an argument."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

Spelling = Callable[[str, object], str]  # gets the arguments of `setting`


class InputError(ValueError):
    """A mistake in a file, an argument or a model's name. The command line prints the message, without a traceback."""


def _as_keyword(path: str, value: object) -> str:
    name = path.rpartition(".")[2]
    return f"`{name}`" if value is ... else f"`{name}={value!r}`"


_spellings: list[Spelling] = [_as_keyword]


def setting(path: str, value: object = ...) -> str:
    """Name an argument, and perhaps a value for it, as the user would write it.

    `setting("model.tuning", "lora")` gives a keyword argument in Python, and a flag under a recipe's command line. So
    call it when the message is made, and not on import.
    """
    return _spellings[-1](path, value)


@contextmanager
def settings_spelled(spelling: Spelling) -> Iterator[None]:
    """Make `setting` use another spelling, in all threads."""
    _spellings.append(spelling)
    try:
        yield
    finally:
        _spellings.pop()


def columns_setting(**mapping: str | None) -> str:
    """Name the `columns` setting with a mapping, as in `columns_setting(prompt="question")`."""
    return setting("data.columns", mapping)


def require_at_least(least: float, section: str, **arguments: float | None) -> None:
    """Refuse any of a section's arguments that is below `least`. None stands for one that is not set."""
    for name, value in arguments.items():
        if value is not None and not value >= least:
            path = f"{section}.{name}" if section else name
            raise InputError(f"{setting(path)} must be at least {least}, not {value}.")
