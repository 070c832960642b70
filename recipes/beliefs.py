"""`python -m recipes.beliefs`: probes for beliefs, and steering."""

from collections.abc import Callable

from recipes.runtime.commands.belief_probes import probe
from recipes.runtime.commands.steering import steer
from recipes.runtime.commands.vectors import generate, vector
from recipes.runtime.functions import Commands


class BeliefsRecipe(Commands):
    """Find beliefs in a model's states, and steer it with vectors: the paper's, or your own."""

    recipe = "beliefs"

    @classmethod
    def functions(cls) -> dict[str, Callable[..., None]]:
        return {"probe": probe, "steer": steer, "vector": vector, "generate": generate}


if __name__ == "__main__":
    BeliefsRecipe.main()
