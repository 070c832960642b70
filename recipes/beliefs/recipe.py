"""The subcommands of `python -m recipes.beliefs`."""

from collections.abc import Callable
from typing import ClassVar

from recipes.beliefs.flags import unused_flags
from recipes.beliefs.probe import probe, study
from recipes.beliefs.steer import control, steer
from recipes.beliefs.vectors import generate, vector
from recipes.runtime.functions import Commands


class BeliefsRecipe(Commands):
    """Find beliefs in a model's states, and steer it with vectors: the paper's, or your own."""

    recipe = "beliefs"
    unused_flags = staticmethod(unused_flags)
    examples: ClassVar = {
        "vector": "--data.path pairs.jsonl --run_dir runs/vector",
        "generate": '--vector_path runs/vector --prompt "Hello!"',
    }

    @classmethod
    def functions(cls) -> dict[str, Callable[..., None]]:
        return {command.__name__: command for command in (probe, study, steer, control, vector, generate)}
