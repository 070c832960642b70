"""Which flags of `recipes.sft` go unread, beyond the rules that all recipes share."""

from collections.abc import Iterator

from recipes.runtime.flags.command import Command, Unused, only_for_training


def unused_flags(command: Command) -> Iterator[Unused]:
    """Yield the rules for the flags that this command would not read."""
    if command.name != "fit":
        yield only_for_training("model.anchor", command)
    if command.name in ("validate", "test"):
        yield Unused("data.max_new_tokens", f"`{command.name}` computes a loss, and generates nothing")
