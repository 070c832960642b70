"""A function of the user's, named as file.py:name or module:name."""

import importlib
import runpy
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from datamodules import InputError
from datamodules.locations import absolute_location


def import_function(location: str, flag: str) -> Callable:
    """Import the function at file.py:name or module:name. `flag` names the setting in messages."""
    source, _, name = location.rpartition(":")
    try:
        path = str(Path(source).expanduser())
        if source.endswith(".py"):
            function = runpy.run_path(path).get(name)
        else:
            function = getattr(importlib.import_module(source), name, None)  # a lazy module has it only when asked
    except Exception as error:  # the user's file may raise anything
        raise InputError(f"Cannot import {source} for {flag}: {type(error).__name__}: {error}.") from error
    if not callable(function):
        raise InputError(f"{source} has no function {name!r}. Check {flag}.")
    return function


@contextmanager
def calling(what: str) -> Iterator[None]:
    """Turn whatever a user's function raises into one line, with the place in the user's code."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)[2:]  # after this one and the caller's
        where = f", at {frames[-1].filename}, line {frames[-1].lineno}" if frames else ""
        raise InputError(f"{what} raised {type(error).__name__}: {error}{where}.") from error


def absolute(name: str) -> str:
    """Return a path, a data location or a file.py:function, as it is found from any working folder.

    Other names stay.
    """
    file, colon, function = name.rpartition(":") if ".py:" in name else (name, "", "")
    return f"{absolute_location(file)}{colon}{function}"
