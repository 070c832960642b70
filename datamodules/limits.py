"""Limits on sizes that can explode, which the environment may raise."""

import os

from datamodules.errors import InputError

_DEFAULTS = {"GLASSFIT_MAX_UNPACKED_MB": 4096, "GLASSFIT_MAX_ROW_CHARACTERS": 1_000_000}


def read_limit(variable: str) -> int:
    """Return the limit that an environment variable sets, or its default."""
    value = os.environ.get(variable) or str(_DEFAULTS[variable])
    if not value.isdecimal():
        raise InputError(f"{variable} must be a whole number, not {value!r}.")
    return int(value)
