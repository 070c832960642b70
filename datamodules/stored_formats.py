"""The current version of each format that glassfit stores, and the check that refuses a newer one.

Every earlier version stays readable. Raise a version here when an older glassfit would misread what is written.
"""

from pathlib import Path
from typing import Literal

from pydantic import AfterValidator

from datamodules.errors import InputError

StoredFormat = Literal[
    "run", "checkpoint", "export", "trained_rows", "probes", "steering", "scenarios", "traces", "reply_cache"
]

FORMAT_VERSIONS: dict[StoredFormat, int] = {
    "run": 2,  # a run folder's run.json
    "checkpoint": 2,
    "export": 2,  # an export's glassfit.json
    "trained_rows": 1,  # the record of the rows that a model was trained on
    "probes": 1,
    "steering": 1,
    "scenarios": 1,  # each row of a file of value conflicts
    "traces": 1,  # each row of a file of reasoning traces
    "reply_cache": 2,  # a teacher's or judge's replies. It is part of their hash, so a newer one is never opened
}


def require_known_format(stored_format: StoredFormat, version: int, what: str | Path | None = None) -> None:
    """Refuse something that a newer glassfit has written.

    Args:
        stored_format: Its entry in `FORMAT_VERSIONS`.
        version: The `format_version` that it states.
        what: The subject of the message, such as its path or "The checkpoint". Leave it out if the caller names that.
    """
    if version > FORMAT_VERSIONS[stored_format]:
        subject = "" if what is None else f"{what} was "
        raise InputError(f"{subject}written by a newer glassfit. Upgrade to open it.")


def known_format(stored_format: StoredFormat) -> AfterValidator:
    """Return `require_known_format` as a pydantic validator, for the `format_version` field of a row."""

    def validate(version: int) -> int:
        require_known_format(stored_format, version)
        return version

    return AfterValidator(validate)
