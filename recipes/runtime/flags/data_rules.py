"""Which --data flags go unread, by source and by subcommand."""

from collections.abc import Iterator
from pathlib import Path

from datamodules.planning.generators import GENERATORS
from recipes.runtime.flags.command import Command, Unused

_FRACTIONS = "data.val_fraction data.test_fraction"
_ONLY_BUILTIN = "it sizes the built-in data, and other data is given"
_FROM_SIZES = "the built-in data is generated split by split. Pass --data.builtin_sizes"


def unused_data_flags(command: Command) -> Iterator[Unused]:
    """Yield the data flags that this command would not read."""
    if command["data.layout"] == "flat":
        yield Unused("data.max_row_tokens", "it is for --data.layout tree")
    if command.name == "predict":
        yield Unused("data.score_trained", "`predict` scores nothing, and leaves out no row")
    if command["data.source"] in ("auto", "builtin", *GENERATORS) and not _has_files(command):
        yield Unused("data.split_version", "it is the rule that splits a file, and this data is generated")
    if command.has("data.val_path"):
        yield from _text_sources(command)
        yield from _text_stages(command)
    if command.recipe == "costom":
        yield from _dialogues(command)
    if command.recipe == "plansformer":
        yield from _problems(command)
    if command.recipe == "anneal":
        yield from _values(command)


def _has_files(command: Command) -> bool:
    return bool(command["data.path"] or command["data.val_path"] or command["data.test_path"])


def _text_sources(command: Command) -> Iterator[Unused]:
    """Yield the unused flags among those for rows of text, as sft, reward, ppo and curvature read them."""
    if command["prompt"]:
        rows = "data.source data.*path data.columns data.builtin_sizes data.seed"
        yield Unused(f"{rows} {_FRACTIONS}", "--prompt takes the place of the data")
    if not _has_files(command):
        yield Unused(_FRACTIONS, _FROM_SIZES)
        yield Unused("data.columns", "it is for a file, and there is no --data.path")
        return
    yield Unused("data.builtin_sizes", _ONLY_BUILTIN)
    if command.name == "predict":
        yield Unused(f"{_FRACTIONS} data.seed", "`predict` takes all the rows of one file")
        given = [flag for flag in ("data.test_path", "data.path", "data.val_path") if command[flag]]
        yield Unused(" ".join(given[1:]), f"`predict` takes the rows of --{given[0]}")
    drawn = False
    for split in ("val", "test"):
        if command[f"data.{split}_path"]:
            yield Unused(f"data.{split}_fraction", f"--data.{split}_path gives that split")
        elif not command["data.path"]:
            yield Unused(f"data.{split}_fraction", "it is a share of --data.path, which is not given")
        else:
            drawn |= bool(command[f"data.{split}_fraction"])
    if not drawn and command.recipe != "ppo":  # PPO also seeds its held-out replies with it
        yield Unused("data.seed", "it seeds the split, and none is drawn. --seed_everything seeds the training")


def _text_stages(command: Command) -> Iterator[Unused]:
    if command.name == "predict":
        yield Unused("data.too_long", "`predict` refuses every row that is too long")
        yield Unused("data.train_on_prompts", "`predict` computes no loss")
    if command.is_one_of("sft", "validate", "test"):
        yield Unused("data.max_new_tokens", f"`{command.name}` computes a loss, and generates nothing")
    if command.recipe == "ppo" and command.name != "fit":
        yield Unused("data.minibatches data.ppo_epochs", f"it is for training, and `{command.name}` does not train")
    if command.is_one_of("ppo", "validate", "test"):
        yield Unused("data.batch_size data.num_workers", f"`{command.name}` samples --data.rollout_batch_size at once")
    if command.is_one_of("ppo", "predict"):
        yield Unused("data.rollout_batch_size", "`predict` takes --data.batch_size")


def _dialogues(command: Command) -> Iterator[Unused]:
    source = command["data.source"]
    path = command["data.path"]
    if command["dialogue"]:
        scenes = "data.source data.*path data.builtin_sizes data.seed data.max_archive_mb"
        yield Unused(f"{scenes} {_FRACTIONS} count", "--dialogue takes the place of the data")
    if command["choices"]:
        yield Unused("data.max_new_tokens", "one of --choices is picked, and nothing is generated")
    if command.name != "fit":
        yield Unused("data.max_rounds data.swap_names", f"it is for training, and `{command.name}` does not train")
    if source != "negotiation_tom":
        yield Unused("data.max_archive_mb", "only --data.source negotiation_tom reads an archive")
    if source == "builtin":
        yield Unused(_FRACTIONS, _FROM_SIZES)
        return
    yield Unused("data.builtin_sizes", _ONLY_BUILTIN)
    if command.name == "predict" and source == "jsonl":
        yield Unused(f"{_FRACTIONS} data.split_path data.seed", "`predict` takes all the dialogues of the file")
    if command["data.split_path"]:
        yield Unused(_FRACTIONS, "--data.split_path gives the splits")
    if source == "casino" and (not path or Path(path).expanduser().is_dir()):
        yield Unused(_FRACTIONS, "CaSiNo's files give the splits. For others, pass --data.split_path")


def _problems(command: Command) -> Iterator[Unused]:
    from_folder = command["data.source"] == "pddl"
    draws_plans = command.name in ("fit", "validate", "data")
    if not from_folder:
        yield Unused("data.test_fraction", "it is a share of a PDDL folder. A generator takes --data.counts")
    if not (from_folder or (command["data.exclude"] and draws_plans)):
        yield Unused("data.max_nesting", "no PDDL file is read")
    if not draws_plans:
        yield Unused("data.plans data.exclude", f"it is for training plans, and `{command.name}` draws none")
    if not draws_plans and from_folder:
        yield Unused("data.counts data.test_fraction", f"`{command.name}` takes the whole folder")
    if command.name in ("predict", "solve"):
        yield Unused("data.walk_steps" + " data.seed" * from_folder, f"`{command.name}` draws no walks")
    if command.name == "predict":
        yield Unused("data.max_states data.time_limit data.max_grounding", "`predict` searches for no optimal plan")
    if command.name == "solve":
        yield Unused("data.state_cot", "`solve` writes actions alone. `data` writes them with states")
    if command.name == "validate":
        yield Unused("data.max_new_tokens", "`validate` computes a loss, and generates nothing")
    if command.name in ("validate", "data") and not from_folder and command["data.plans"] == "optimal":
        yield Unused("data.walk_steps", "optimal plans need no walks. Choose other --data.plans")


def _values(command: Command) -> Iterator[Unused]:
    if command.name in ("test", "traces") and not command["data.count"]:
        templated = command.name == "traces" and not (command["teacher.url"] or command["teacher.name"])
        if not templated:
            yield Unused("data.seed", "it seeds the draw of --data.count, and without that all are taken")
    if command["data.mode"] == "likelihood":
        yield Unused("data.max_new_tokens", "nothing is generated, unless with --data.mode reason")
    if command["data.path"]:
        yield Unused("data.builtin_size", _ONLY_BUILTIN)
