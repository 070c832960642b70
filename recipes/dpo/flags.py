"""Which flags of `recipes.dpo` go unread, beyond the rules that all recipes share."""

from collections.abc import Iterator

from recipes.runtime.flags.command import Command, Unused
from recipes.runtime.flags.training_rules import FIT_DOES_NOT_PREDICT


def unused_flags(command: Command) -> Iterator[Unused]:
    """Yield the rules for the flags that this command would not read."""
    if command.name == "fit":
        yield FIT_DOES_NOT_PREDICT
    if command.name == "predict":
        yield Unused("model.beta model.loss_type model.label_smoothing", "`predict` computes no loss")
        yield Unused("data.replies", "`predict` replies to every prompt")
    elif command["data.replies"] == 0:
        yield Unused("data.max_new_tokens", "with --data.replies 0, nothing is generated")
