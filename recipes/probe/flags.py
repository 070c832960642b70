"""Which flags of `recipes.probe` go unread, beyond the rules that all recipes share."""

from collections.abc import Iterator

from recipes.runtime.flags.command import Command, Unused, read_after_all
from recipes.runtime.flags.training_rules import unused_seed


def unused_flags(command: Command) -> Iterator[Unused]:
    """Yield the rules for the flags that this command would not read."""
    if command.name == "screen":
        yield unused_seed(command)
    if command.name == "screen" and command["baseline"] != "reply":
        yield Unused("max_new_tokens", "nothing is generated, unless with --baseline reply")
    if not (command["label.question"] or command["task.question"]):
        yield Unused("judge.*", "there is no question to judge")
    if command.name == "sweep":  # its data flags are not those of a trainer's data module
        yield read_after_all("data.*")
