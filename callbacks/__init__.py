"""When to measure and where to log: thin Lightning callbacks."""

from callbacks.progress import Progress

__all__ = ["Progress"]
