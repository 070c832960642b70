"""One module per benchmark, and the references that they are timed against."""

import os
from pathlib import Path


def public_file(name: str) -> str | None:
    """Its path under GLASSFIT_TEST_DATA or ../shared/data, if it is there."""
    path = Path(os.environ.get("GLASSFIT_TEST_DATA", Path(__file__).parents[3] / "shared" / "data"), name)
    return str(path) if path.exists() else None
