"""Which flags of `recipes.ppo` go unread, beyond the rules that all recipes share."""

from collections.abc import Iterator

from recipes.runtime.flags.command import Command, Unused, only_for_training, read_after_all
from recipes.runtime.flags.training_rules import FIT_DOES_NOT_PREDICT

_OBJECTIVE = (
    "model.kl_coef model.missing_eos_penalty model.normalise_reward model.gamma model.lam model.clip model.value_*"
)


def unused_flags(command: Command) -> Iterator[Unused]:
    """Yield the rules for the flags that this command would not read."""
    if command.name == "fit":
        yield FIT_DOES_NOT_PREDICT
    else:
        yield only_for_training(f"{_OBJECTIVE} data.minibatches data.ppo_epochs", command)
    if command.name in ("validate", "test"):
        yield Unused("data.batch_size data.num_workers", f"`{command.name}` samples --data.rollout_batch_size at once")
    if command.name == "predict":
        yield Unused("model.reward* model.answer_after model.temperature", "`predict` replies greedily, with no reward")
        yield Unused("data.rollout_batch_size", "`predict` takes --data.batch_size")
    else:
        yield read_after_all("data.seed")  # it seeds the held-out replies, even where no split is drawn
