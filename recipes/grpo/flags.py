"""Which flags of `recipes.grpo` go unread, beyond the rules that all recipes share."""

from collections.abc import Iterator

from recipes.runtime.flags.command import Command, Unused
from recipes.runtime.flags.policy_rules import unused_policy_flags


def unused_flags(command: Command) -> Iterator[Unused]:
    """Yield the rules for the flags that this command would not read."""
    yield from unused_policy_flags(command, "model.group_size model.baseline")
    if command["data.minibatches"] == command["data.ppo_epochs"] == 1:
        yield Unused("model.clip", "a round has one step, so every ratio is 1. Raise --data.minibatches or ppo_epochs")
