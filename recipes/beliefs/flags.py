"""Which flags of `recipes.beliefs` go unread, beyond the rules that all recipes share."""

from collections.abc import Iterator

from recipes.runtime.flags.command import Command, Unused
from recipes.runtime.flags.training_rules import unused_seed


def unused_flags(command: Command) -> Iterator[Unused]:
    """Yield the rules for the flags that this command would not read."""
    if command.name in ("probe", "generate"):
        yield unused_seed(command)
    if command.name == "vector":
        yield from _vector(command)
    if command.name == "steer":
        yield Unused("data.split", "it is for `probe`. `steer` always splits by template")
    if command.name == "steer" and command["data.source"] == "bigtom":
        yield Unused("data.seed", "BigToM's templates are split in their order. --seed_everything seeds the controls")
    if command.name == "generate":
        yield Unused("model.batch_size", "there is one prompt")


def _vector(command: Command) -> Iterator[Unused]:
    if command["trait"]:
        yield Unused("data.columns chat", "it is for a file of pairs, and --trait takes its place")
    else:
        yield Unused("teacher.* data.prompts_path", "it is for --trait")
    if not (command["teacher.url"] or command["teacher.name"]):
        yield Unused("teacher.*", "there is no --teacher.url")
    if not command["label.question"]:
        yield Unused("judge.*", "there is no --label.question to judge")
    if not command["steering.alphas"]:
        on_steering_alone = (
            "steering.random" if command["trait"] else "steering.random label.* max_new_tokens seed_everything"
        )
        yield Unused(on_steering_alone, "without --steering.alphas nothing is steered")
