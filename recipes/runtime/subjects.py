"""The `--model.*` flags of a model that is only read or steered, and the `Subject`s that they make."""

from typing import Annotated, Any

from modules.backbone.subject import Subject
from recipes.runtime.functions import FlagsOf

Model = Annotated[Any, FlagsOf(Subject)]


def subjects(model: Any, others: list[str] | None) -> list[Subject]:
    """Return the model that the flags name, and then the `others`, which take the same flags but for the revision.

    A mistake in any of them shows at once, and none has loaded its weights yet.
    """
    compared: list[dict[str, Any]] = [{**model, "name": name, "revision": None} for name in others or ()]
    return [Subject(**settings) for settings in [model, *compared]]
