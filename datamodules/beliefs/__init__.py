"""Stories in which someone does or does not notice a change: BigToM's, and built-in ones."""

from datamodules.beliefs.stories import Stories
from datamodules.beliefs.templates import Task

__all__ = ["Stories", "Task"]
