"""Which flags of `recipes.anneal` go unread, beyond the rules that all recipes share."""

from collections.abc import Iterator

from recipes.runtime.flags.command import Command, Unused
from recipes.runtime.flags.data_rules import ONLY_BUILTIN
from recipes.runtime.flags.training_rules import unused_seed


def unused_flags(command: Command) -> Iterator[Unused]:
    """Yield the rules for the flags that this command would not read."""
    if command.name == "traces":
        yield unused_seed(command)
    yield from _data(command)
    if command.name == "scenarios" and not command["judge.url"]:
        yield Unused("judge.key_variable", "without --judge.url, the judge has the teacher's server and key")
    builtin = command["data.source"] == "auto" and not command["data.path"]
    if command.name == "traces" and builtin and not (command["teacher.url"] or command["teacher.name"]):
        reason = "with no teacher the traces come from templates. Name one with --teacher.url and --teacher.name"
        yield Unused("teacher.* words data.values_path", reason)
    if command["algorithm"]:
        yield from _last_stage(command, command["algorithm"])
    if "rlhf" not in (command["arms"] or [command["arm"] or "rlhf"]):
        yield Unused("ask_length", "it is for the rlhf arm")
    if command["arm"] == "rlhf" or command["arms"] == ["rlhf"]:
        yield Unused("sft sft.*", "the rlhf arm has no SFT stage")


def _last_stage(command: Command, algorithm: str) -> Iterator[Unused]:
    for other in {"ppo", "grpo", "dpo"} - {algorithm}:
        yield Unused(f"{other} {other}.*", f"it is for --algorithm {other}")
    stage_flags = command[algorithm] or {}
    if algorithm == "dpo":
        yield Unused("reward reward.*", "DPO needs no reward model")
    if stage_flags.get("model.reward"):
        yield Unused("reward reward.*", f"with --{algorithm}.model.reward, no reward model is trained")
    if stage_flags.get("data.max_new_tokens"):
        yield Unused("room", f"--{algorithm}.data.max_new_tokens takes its place")


def _data(command: Command) -> Iterator[Unused]:
    if command.name in ("test", "traces") and not command["data.count"]:
        templated = command.name == "traces" and not (command["teacher.url"] or command["teacher.name"])
        if not templated:
            yield Unused("data.seed", "it seeds the draw of --data.count, and without that all are taken")
    if command["data.mode"] in ("rotated", "likelihood"):
        yield Unused("data.max_new_tokens", "nothing is generated, unless with --data.mode reason")
    if command["data.path"]:
        yield Unused("data.builtin_size", ONLY_BUILTIN)
    if command["data.path"] and command.name in ("fit", "study"):
        yield Unused("data.source", ONLY_BUILTIN)
