"""Checks of whole runs. Each returns what it has measured."""

import json
from contextlib import redirect_stdout
from importlib import import_module
from importlib.util import find_spec
from io import StringIO
from pathlib import Path

import torch
from safetensors.torch import load_file

from gpu_checks.context import CheckContext, Skipped, require, run_recipe
from gpu_checks.jobs import JOBS, job_command, write_inputs
from recipes.runtime.functions import Commands


def every_recipe_runs(context: CheckContext) -> str:
    """Check that each recipe's smallest job writes a report, on its default device and at its default precision."""
    write_inputs(context.folder)
    for job in JOBS:
        name, *arguments = job_command(job, context.model, context.folder, context.folder / "jobs")
        with redirect_stdout(StringIO()):
            _recipe(name).call(arguments)
        require((context.folder / "jobs" / job / "report.html").is_file(), f"{job} wrote no report")
    return f"{len(JOBS)} jobs"


def a_deterministic_run_repeats(context: CheckContext) -> str:
    """Check that two deterministic runs end in the same weights, bit for bit."""
    exports = []
    for name in ("first", "second"):
        command = job_command("sft", context.model, context.folder, context.folder / name)
        _succeed(*command, "--trainer.deterministic=true")
        exports.append(load_file(context.folder / name / "sft/export/adapter_model.safetensors"))
    first, second = exports
    require(all(first[name].equal(second[name]) for name in first), "two runs ended in different weights")
    return f"{len(first)} matrices equal bit for bit"


def zero_3_keeps_float32_rewards(context: CheckContext) -> str:
    """Check that a reward model that trains in bf16 under ZeRO-3 gives rewards that are not rounded to bf16.

    The run has Muon, the smallest sub-groups, and the optimiser's state offloaded to the host.
    """
    sharding = {"stage3_param_persistence_threshold": 0, "sub_group_size": 0, "offload_optimizer": {"device": "cpu"}}
    write_inputs(context.folder)
    flags = [f"--model.name={context.model}", f"--data.path={context.folder / 'pairs.json'}", "--model.optimizer=muon"]
    flags += [_zero_3(context.folder, sharding), "--trainer.precision=bf16-mixed", "--data.batch_size=2"]
    _succeed("reward", "fit", f"--run_dir={context.folder / 'zero'}", *flags, "--data.test_fraction=0.3")
    rows = map(json.loads, (context.folder / "zero/predictions.jsonl").read_text("utf-8").splitlines())
    rewards = torch.tensor([value for row in rows for key, value in row.items() if "reward" in key])
    finer = int((rewards != rewards.bfloat16().float()).sum())
    evidence = f"{finer} of {len(rewards)} rewards are finer than bf16"
    require(finer > len(rewards) / 2, evidence)
    return evidence


def zero_refuses_gpus_by_index(context: CheckContext) -> str:
    """Check that DeepSpeed refuses a list of GPUs, and advises CUDA_VISIBLE_DEVICES."""
    command = job_command("sft", context.model, context.folder, context.folder / "indexed")
    strategy = _zero_3(context.folder, {})
    context.require_gpus(2)
    output = run_recipe(*command, strategy, "--trainer.devices=[1]").stdout
    require("CUDA_VISIBLE_DEVICES=1" in output, f"--trainer.devices [1] was not refused: {output[-500:]}")
    return "--trainer.devices [1] is refused"


def _recipe(name: str) -> type[Commands]:
    """Return the recipe class that the package `recipes.<name>` exports."""
    members = vars(import_module(f"recipes.{name}")).values()
    return next(member for member in members if isinstance(member, type) and issubclass(member, Commands))


def _succeed(*command: str) -> None:
    process = run_recipe(*command)
    require(process.returncode == 0, process.stdout[-1000:])


def _zero_3(folder: Path, settings: dict[str, object]) -> str:
    """Write a ZeRO-3 configuration with these settings, and return the flag that names it."""
    if not find_spec("deepspeed"):
        raise Skipped("needs DeepSpeed")
    (folder / "zero3.json").write_text(json.dumps({"zero_optimization": {"stage": 3, **settings}}))
    return f"--trainer.strategy={folder / 'zero3.json'}"
