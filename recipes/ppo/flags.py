"""Which flags of `recipes.ppo` go unread, beyond the rules that all recipes share."""

from collections.abc import Iterator

from recipes.runtime.flags.command import Command, Unused
from recipes.runtime.flags.policy_rules import unused_policy_flags


def unused_flags(command: Command) -> Iterator[Unused]:
    """Yield the rules for the flags that this command would not read."""
    return unused_policy_flags(command, "model.normalise_reward model.gamma model.lam model.value_*")
