"""The flags of a model that is only read or steered."""

from typing import Annotated, Any

from modules.backbone.subject import Subject
from recipes.runtime.functions import FlagsOf

Model = Annotated[Any, FlagsOf(Subject)]


def subjects(model: Any, others: list[str] | None) -> list[Subject]:
    """All are checked now, and none has its weights yet."""
    compared: list[dict[str, Any]] = [{**model, "name": name, "revision": None} for name in others or ()]
    return [Subject(**settings) for settings in [model, *compared]]
