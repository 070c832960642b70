"""The subcommands of `python -m recipes.beliefs`."""

from collections.abc import Callable

from recipes.beliefs.probe import probe
from recipes.beliefs.steer import steer
from recipes.beliefs.vectors import generate, vector
from recipes.runtime.functions import Commands


class BeliefsRecipe(Commands):
    """Find beliefs in a model's states, and steer it with vectors: the paper's, or your own."""

    recipe = "beliefs"

    @classmethod
    def functions(cls) -> dict[str, Callable[..., None]]:
        return {"probe": probe, "steer": steer, "vector": vector, "generate": generate}
