"""Which flags go unread in the recipes that learn from a reward."""

from collections.abc import Iterator

from recipes.runtime.flags.command import Command, Unused, only_for_training, read_after_all
from recipes.runtime.flags.training_rules import FIT_DOES_NOT_PREDICT

_TRAINING = "model.kl_coef model.missing_eos_penalty model.clip data.minibatches data.ppo_epochs"


def unused_policy_flags(command: Command, objective: str) -> Iterator[Unused]:
    """Yield the rules for the flags that this command would not read. `objective` names the algorithm's own."""
    if command.name == "fit":
        yield FIT_DOES_NOT_PREDICT
    else:
        yield only_for_training(f"{_TRAINING} {objective}", command)
    if command.name in ("validate", "test"):
        yield Unused("data.batch_size data.num_workers", f"`{command.name}` samples --data.rollout_batch_size at once")
    if command.name == "predict":
        scoring = "model.reward* model.watch model.answer_after model.temperature"
        yield Unused(scoring, "`predict` replies greedily, with no reward")
        yield Unused("data.rollout_batch_size", "`predict` takes --data.batch_size")
    else:
        yield read_after_all("data.seed")  # it seeds the held-out replies, even where no split is drawn
