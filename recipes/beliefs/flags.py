"""Which flags of `recipes.beliefs` go unread, beyond the rules that all recipes share."""

from collections.abc import Iterator

from recipes.runtime.flags.command import Command, Unused
from recipes.runtime.flags.training_rules import unused_seed


def unused_flags(command: Command) -> Iterator[Unused]:
    """Yield the rules for the flags that this command would not read."""
    if command.name in ("probe", "vector", "generate"):
        yield unused_seed(command)
    if command.name == "steer":
        yield Unused("data.split", "it is for `probe`. `steer` always splits by template")
    if command.name == "steer" and command["data.source"] == "bigtom":
        yield Unused("data.seed", "BigToM's templates are split in their order. --seed_everything seeds the controls")
    if command.name == "generate":
        yield Unused("model.batch_size", "there is one prompt")
