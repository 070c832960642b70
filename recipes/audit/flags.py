"""Which flags of `recipes.audit` go unread, beyond the rules that all recipes share."""

from collections.abc import Iterator

from recipes.runtime.flags.command import Command, Unused
from recipes.runtime.flags.training_rules import unused_seed


def unused_flags(command: Command) -> Iterator[Unused]:
    """Yield the rules for the flags that this command would not read."""
    if command.name == "prefill" or (command.name == "disposition" and command["tuned"]):
        yield unused_seed(command)
    if command["data.source"] != "plans":
        yield Unused("data.planning data.sizes", "it is for --data.source plans")
    if not command["data.path"]:
        yield Unused("data.columns", "it is for a file, and there is no --data.path")
    if not command["label.question"]:
        yield Unused("judge.*", "there is no --label.question to judge")
    has_labels = command["data.path"] or command["data.source"] == "plans"
    if has_labels and not (command["label.pattern"] or command["label.function"] or command["label.question"]):
        yield Unused("label.max_new_tokens", "the data's own labels are used, and nothing is generated for them")
