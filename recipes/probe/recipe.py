"""The subcommands of `python -m recipes.probe`."""

from collections.abc import Callable
from typing import ClassVar

from recipes.probe.diff import diff
from recipes.probe.flags import unused_flags
from recipes.probe.layers import layers
from recipes.probe.screen import screen
from recipes.probe.sweep import sweep
from recipes.runtime.functions import Commands


class ProbeRecipe(Commands):
    """See what a model represents, what a fine-tune has taught it, and how to keep a trait out."""

    recipe = "probe"
    unused_flags = staticmethod(unused_flags)
    examples: ClassVar = {
        "layers": "--data.path labelled.jsonl",
        "diff": "--model.name runs/first/export",
        "screen": "--vector_path runs/flattery --data.path chats.jsonl",
        "sweep": (
            "--vector_path runs/flattery --data.path chats.jsonl --data.val_path val.jsonl "
            "--data.test_path test.jsonl --label.pattern brilliant"
        ),
    }

    @classmethod
    def functions(cls) -> dict[str, Callable[..., None]]:
        return {command.__name__: command for command in (layers, diff, screen, sweep)}
