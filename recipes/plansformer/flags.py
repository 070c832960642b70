"""Which flags of `recipes.plansformer` go unread, beyond the rules that all recipes share."""

from collections.abc import Iterator

from datamodules.planning.generators import GENERATORS
from modules.plansformer.scratch import SCRATCH
from recipes.runtime.flags.command import Command, Unused, read_after_all
from recipes.runtime.flags.data_rules import NO_FILE_TO_SPLIT
from recipes.runtime.flags.training_rules import FIT_DOES_NOT_PREDICT, NO_ADAPTER, unused_seed, unused_when_probing_once

NOTATION = ("state_cot", "canonical_names")  # the data's flags that a model remembers


def unused_flags(command: Command) -> Iterator[Unused]:
    """Yield the rules for the flags that this command would not read."""
    if command.name == "fit":
        yield FIT_DOES_NOT_PREDICT
        if SCRATCH.fullmatch(command["model.name"]):
            yield NO_ADAPTER
    if command.name in ("fit", "validate", "test", "predict") and not SCRATCH.fullmatch(command["model.name"]):
        yield Unused("model.words", "this model has its own tokenizer")
    if command.name == "test":  # it probes on its problems, and needs no file of labels
        yield from unused_when_probing_once(command)
        yield read_after_all("probes.*")
    if command.name in ("solve", "data"):
        yield unused_seed(command)
    yield from _problems(command)


def _problems(command: Command) -> Iterator[Unused]:
    from_folder = command["data.source"] == "pddl"
    draws_plans = command.name in ("fit", "validate", "data", "shorten")
    if command["data.source"] in GENERATORS:
        yield NO_FILE_TO_SPLIT
    if command["data.source"] != "logistics":
        yield Unused("data.max_cities data.max_airplanes", "it is for --data.source logistics")
    if not from_folder:
        yield Unused("data.test_fraction", "it is a share of a PDDL folder. A generator takes --data.counts")
    if not (from_folder or (command["data.exclude"] and draws_plans)):
        yield Unused("data.max_nesting", "no PDDL file is read")
    if not draws_plans:
        yield Unused("data.plans data.exclude", f"it is for training plans, and `{command.name}` draws none")
    if command.name not in ("fit", "data"):
        yield Unused("data.plans_path", f"it is for training plans, and `{command.name}` takes none")
    if not draws_plans and from_folder:
        yield Unused("data.counts data.test_fraction", f"`{command.name}` takes the whole folder")
    if command.name in ("predict", "solve"):
        yield Unused("data.walk_steps" + " data.seed" * from_folder, f"`{command.name}` draws no walks")
    if command.name == "predict":
        yield Unused("data.max_states data.time_limit", "`predict` searches for no optimal plan")
    if command.name == "predict" and not from_folder:
        yield Unused("data.max_grounding", "`predict` grounds only the quantifiers of a PDDL file")
    if command.name == "solve":
        yield Unused("data.state_cot", "`solve` writes actions alone. `data` writes them with states")
        yield Unused("data.canonical_names", "`solve` uses no model")
    if command.name == "validate":
        yield Unused("data.max_new_tokens", "`validate` computes a loss, and generates nothing")
    searched = ("optimal", "satisficing")
    if command.name in ("validate", "data") and not from_folder and command["data.plans"] in searched:
        yield Unused("data.walk_steps", f"{command['data.plans']} plans need no walks. Choose other --data.plans")
