"""How a method of several stages reports its progress, without knowing of a terminal."""

from collections.abc import Callable

OnBatch = Callable[[int, int], None]  # gets how many items are done, and the total
StageProgress = Callable[[str], OnBatch]  # gets the name of a stage as it begins


def no_progress(stage: str) -> OnBatch:
    """Return a callback that shows nothing."""
    return lambda done, total: None
