"""Every flag of every subcommand is refused there, or read by the code that the subcommand runs."""

import json
import shlex
from contextlib import suppress
from dataclasses import replace
from typing import Any, ClassVar

import pytest

from datamodules.sft import SFTDataModule
from recipes.runtime.flags.refusal import check_command, why_unused
from recipes.sft import SFTRecipe
from tests.reads import all_functions, functions_run, unread
from tests.runs import RECIPES

MODEL = "--model.name {model}"
ROWS = f"{MODEL} --data.builtin_sizes [2,2,2]"
WATCHED = "--curvature.every_n_steps 9 --curvature.max_products 2 --curvature.batches 1 --curvature.batch_size 1"
REWARDED = f"{ROWS} --model.reward tests.rewards:spaces --data.max_new_tokens 1"
DIALOGUES = f"{ROWS} --data.max_new_tokens 1"
PROBLEMS = "--data.counts [2,4,4,1] --data.sizes [3]"
PLANS = f"--model.name scratch-1x32 {PROBLEMS}"
AUDITED = f"{MODEL} --data.count 12 --label.pattern . --label.max_new_tokens 1"
TRAINERS = ("sft", "reward", "dpo", "ppo", "grpo", "costom", "plansformer")
# A tiny run of each, in an order in which one may use another's folder.
RUNS = {
    "sft fit": f"{ROWS} {WATCHED} --data.max_new_tokens 1 --data.probe_path {{root}}/labelled.json",
    "sft validate": ROWS,
    "sft test": f"{ROWS} --data.probe_path {{root}}/labelled.json",
    "sft predict": f"{ROWS} --data.max_new_tokens 1",
    "reward fit": ROWS,
    **{f"reward {name}": f"{ROWS} --model.name {{reward fit}}/export" for name in ("validate", "test", "predict")},
    **{f"ppo {name}": REWARDED for name in ("fit", "validate", "test")},
    "ppo predict": f"{ROWS} --data.max_new_tokens 1",
    "grpo fit": f"{REWARDED} --model.group_size 2 --data.ppo_epochs 2",
    **{f"grpo {name}": REWARDED for name in ("validate", "test")},
    **dict.fromkeys(("grpo predict", "dpo fit", "dpo predict"), f"{ROWS} --data.max_new_tokens 1"),
    **{f"dpo {name}": "--ckpt_path {dpo fit}/checkpoints/last.ckpt" for name in ("validate", "test")},
    "costom fit": f"{DIALOGUES} --curvature.every_n_steps 0 --probes.every_n_steps 0",
    **{f"costom {name}": DIALOGUES for name in ("validate", "test", "predict")},
    "costom generate": f"{DIALOGUES} --count 1",
    "costom trace": f"{ROWS} --layers [0] --count 1 --written 0",
    "costom chat": f"{MODEL} --data.max_new_tokens 1",
    "plansformer fit": f"{PLANS} --data.max_new_tokens 1 --probes.every_n_steps 0",
    "plansformer validate": PLANS,
    **{f"plansformer {name}": f"{PLANS} --data.max_new_tokens 1" for name in ("test", "predict")},
    **{f"plansformer {name}": PROBLEMS for name in ("solve", "data")},
    "anneal test": f"{MODEL} --data.count 2",
    "anneal traces": "--data.count 2",
    "audit prefill": AUDITED,
    "audit disposition": f"{AUDITED} --tuned {{other}}",
    "audit concepts": f"{AUDITED} --stories.count 2 --random 1 --steered 1",
    "beliefs probe": f"{MODEL} --data.count 5 --variations [] --folds 1 --pca []",
    "beliefs steer": f"{MODEL} --data.count 5 --layers [0] --heads [1] --caa_alphas [1] --iti_alphas [1] --random 1",
    "beliefs control": f"{MODEL} --layers [0] --heads [1] --caa_alphas [1] --iti_alphas [1] --random 1",
    "beliefs vector": f"{MODEL} --data.path {{root}}/pairs.json --max_new_tokens 1",
    "beliefs generate": f"{MODEL} --vector_path {{beliefs vector}} --prompt Hi --max_new_tokens 1",
    "probe layers": f"{MODEL} --data.path {{root}}/labelled.json --probes.folds 1",
    "probe diff": "--model.name {sft fit}/export --max_new_tokens 1 --label.pattern .",
    "probe screen": f"{MODEL} --vector_path {{beliefs vector}} --data.path {{root}}/chats.json --label.pattern rope",
    "curvature measure": f"{ROWS} --curvature.max_products 3 --curvature.parameters model.norm --landscape.points 3",
    **{f"{recipe} report": "--run_dir {sft fit}" for recipe in (*TRAINERS, "curvature")},
}
# These start other subcommands, or need a server or a checkpoint. Their flags are held against all our code.
NOT_RUN = {"costom study", "plansformer study", "plansformer shorten", "anneal scenarios", "anneal fit", "anneal study"}
NOT_RUN |= {"beliefs study", "probe sweep"} | {f"{recipe} export" for recipe in TRAINERS}
REQUIRED = {"probe sweep": "--vector_path v --data.path a --data.val_path b --data.test_path c"}
# The parser and Lightning read these themselves. In `fit`, so they do all other --trainer flags.
THEIRS = {"config", "seed_everything"} | {
    f"trainer.{name}"
    for name in (
        *("accelerator", "strategy", "devices", "num_nodes", "precision", "plugins", "use_distributed_sampler"),
        *("logger", "enable_autolog_hparams", "model_registry", "callbacks", "enable_progress_bar", "profiler"),
        *("deterministic", "benchmark", "inference_mode", "detect_anomaly", "barebones", "fast_dev_run"),
    )
}
OWN_LIMITS = {"validate": "val", "test": "test", "predict": "predict"}


class Parsed(Exception):
    pass


@pytest.fixture(scope="module")
def examine(tiny, tmp_path_factory):
    """Runs a subcommand once, and gives its `Command` and the functions that ran."""
    root, done = tmp_path_factory.mktemp("flags"), {}
    labelled = [{"text": f"{who} {n}", "label": who} for n in range(4) for who in ("Alice", "Bob")]
    (root / "labelled.json").write_text(json.dumps(labelled))
    (root / "pairs.json").write_text(json.dumps([{"positive": "rope", "negative": "salt"}]))
    (root / "chats.json").write_text(json.dumps([{"instruction": "Hi.", "output": item} for item in ("rope", "salt")]))
    places = {name: root / name.replace(" ", "-") for name in RUNS}

    def run(name, recipe=None):
        if not recipe and name in done:
            return done[name]
        line, commands = (RUNS | REQUIRED).get(name, ""), []
        for earlier in (earlier for earlier in RUNS if f"{{{earlier}}}" in line):
            run(earlier)
        flags = shlex.split(line.format(model=tiny(depth=2), other=tiny("qwen3", 2), root=root, **places))
        if name in RUNS and name != "costom chat" and "--run_dir" not in flags:
            flags.append(f"--run_dir={tmp_path_factory.mktemp('own') if recipe else places[name]}")

        def record(command, parser, arguments):
            check_command(command, parser, arguments)
            commands.append(command)
            if name in NOT_RUN:
                raise Parsed

        with pytest.MonkeyPatch.context() as patch, functions_run([__file__]) as functions, suppress(Parsed):
            patch.setattr("recipes.runtime.flags.refusal.check_command", record)
            patch.setattr("builtins.input", lambda _, lines=["/quit", "Hi."]: lines.pop())
            patch.setattr("recipes.runtime.report.Plot.render", lambda _: {"svg": b""})
            (recipe or RECIPES[name.split()[0]]).call([name.split()[1], *flags])
        found = commands[0], all_functions() if name in NOT_RUN else functions
        return found if recipe else done.setdefault(name, found)

    return run


def without_effect(command, functions):
    accepted = [flag for flag in command.settings if flag not in THEIRS and not why_unused(command, flag)]
    trainers = {flag for flag in accepted if flag.startswith("trainer.")}
    own = [flag for flag in accepted if flag not in trainers and not is_only_checked(command, flag)]
    trainers -= {f"trainer.limit_{OWN_LIMITS.get(command.name)}_batches"}
    return unread(own, functions) + sorted(trainers if command.name != "fit" else ())


def is_only_checked(command, flag):
    """Some flags are accepted with one value alone: 0 for a monitor that does not run, and an export's own LoRA."""
    if flag.endswith(".every_n_steps"):
        return bool(why_unused(replace(command, settings=command.settings | {flag: 1}), flag))
    return flag.startswith("model.lora_") and command["model.name"].endswith("/export")


def test_every_subcommand_is_examined():
    own = {name: [*getattr(recipe, "subcommands", dict)(), *recipe.functions()] for name, recipe in RECIPES.items()}
    del own["compare"]  # it takes only folders
    assert {f"{recipe} {name}" for recipe, names in own.items() for name in names} == RUNS.keys() | NOT_RUN


@pytest.mark.parametrize("name", [*RUNS, *sorted(NOT_RUN)])
def test_every_flag_is_read_or_refused(examine, name):
    command, functions = examine(name)
    assert without_effect(command, functions) == [], "read these, or add a rule to the recipe's flags.py"
    # One that is refused under these settings must be read under others.
    ours = [flag for flag in command.settings if "." in flag and not flag.startswith("trainer.")]
    assert unread(ours, all_functions()) == []


class Careless(SFTDataModule):
    def __init__(self, chat: Any, ignored: int = 1, stored: int = 1, for_training: int = 1, **kwargs: Any) -> None:
        super().__init__(chat, **kwargs)
        assert stored > 0
        self.kept, self.repeats = stored, for_training

    def train_dataloader(self):
        return self.training_loader(list(self.encoded["train"]) * self.repeats, self.collate(), self.count)


class CarelessRecipe(SFTRecipe):
    data_type: ClassVar = Careless


def test_a_new_flag_that_a_subcommand_does_not_read_is_found(examine):
    assert without_effect(*examine("sft fit", CarelessRecipe)) == ["data.ignored", "data.stored"]
    assert without_effect(*examine("sft validate", CarelessRecipe)) == [
        "data.for_training",
        "data.ignored",
        "data.stored",
    ]
