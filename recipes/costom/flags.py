"""Which flags of `recipes.costom` go unread, beyond the rules that all recipes share."""

from collections.abc import Iterator
from pathlib import Path

from modules.costom.bridge import IN_PLAIN_TEXT
from recipes.runtime.flags.command import Command, Unused, only_for_training
from recipes.runtime.flags.data_rules import FRACTIONS, FROM_SIZES, ONLY_BUILTIN
from recipes.runtime.flags.training_rules import FIT_DOES_NOT_PREDICT, unused_seed


def unused_flags(command: Command) -> Iterator[Unused]:
    """Yield the rules for the flags that this command would not read."""
    if command.name == "fit":
        yield FIT_DOES_NOT_PREDICT
    if command["model.method"] in IN_PLAIN_TEXT:
        yield Unused("model.read_layer model.write_layer", f"{command['model.method']} patches no layer")
    if command.name == "generate" or (command.name == "trace" and not command["tune_steps"]):
        yield unused_seed(command)
    yield from _dialogues(command)
    if command.name == "trace":
        yield Unused("model.read_layer model.write_layer", "`trace` sweeps the layers. Choose them with --layers")
        yield Unused("model.max_new_tokens", "`trace` writes no utterances")
        if not command["tune_steps"]:
            yield Unused("fit fit.*", "nothing is trained without --tune_steps")
    if command.name == "chat" or (command.name == "generate" and command["dialogue"]):
        yield Unused("model.batch_size", "there is one dialogue")
    if command.name == "study" and not (command["judge.url"] or command["judge.name"]):
        yield Unused("judge.*", "there is no judge. Name one with --judge.url and --judge.name")


def _dialogues(command: Command) -> Iterator[Unused]:
    source = command["data.source"]
    path = command["data.path"]
    if command["dialogue"]:
        scenes = "data.source data.*path data.builtin_sizes data.seed data.max_archive_mb"
        yield Unused(f"{scenes} {FRACTIONS} count", "--dialogue takes the place of the data")
    if command.name == "predict":
        yield Unused("data.control_conversations data.speech_contexts", "`predict` scores nothing")
    if command.name != "fit":
        yield only_for_training("data.max_rounds data.swap_names model.anchor model.contrast model.turns", command)
    if source != "negotiation_tom":
        yield Unused("data.max_archive_mb", "only --data.source negotiation_tom reads an archive")
    if source == "builtin":
        yield Unused(FRACTIONS, FROM_SIZES)
        return
    if source != "builtin+bigtom":
        yield Unused("data.builtin_sizes", ONLY_BUILTIN)
    if command.name == "predict" and source == "jsonl":
        yield Unused(f"{FRACTIONS} data.split_path data.seed", "`predict` takes all the dialogues of the file")
    if command["data.split_path"]:
        yield Unused(FRACTIONS, "--data.split_path gives the splits")
    if source == "casino" and (not path or Path(path).expanduser().is_dir()):
        yield Unused(FRACTIONS, "CaSiNo's files give the splits. For others, pass --data.split_path")
