"""Check on small models what only a GPU can settle, or take a few steps of each preset in its real shape."""

import json
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from jsonargparse import auto_cli
from rich.console import Console

sys.path.insert(1, str(Path(__file__).parents[1]))  # check this checkout, not an installed copy

from datamodules import InputError
from gpu_checks import kernels, placement, runs
from gpu_checks.context import CheckContext, Failed, Skipped
from gpu_checks.presets import step_presets
from gpu_checks.speed import measure_speed
from modules.backbone.placement import Placement
from modules.curvature.memory import in_units
from modules.memory_limits import host_limit
from recipes.runtime import Table
from recipes.runtime.terminal import plain_terminal, say

CHECKS: dict[str, Callable[[CheckContext], str]] = {
    "curvature": kernels.curvature_equals_the_hosts,
    "sdpa": kernels.sdpa_avoids_cudnn,
    "flex": kernels.flex_attention_equals_sdpa,
    "compile": kernels.compiled_blocks_equal_plain_ones,
    "adapter": placement.adapters_load_on_the_host,
    "device_map": placement.a_device_map_keeps_float32_logits,
    "pythia": placement.pythia_is_trained_in_float32,
    "zero_rewards": runs.zero_3_keeps_float32_rewards,
    "zero_devices": runs.zero_refuses_gpus_by_index,
    "repeat": runs.a_deterministic_run_repeats,
    "recipes": runs.every_recipe_runs,
}


def check(
    only: list[str] | None = None,
    presets: list[str] | None = None,
    stage: int | None = None,
    devices: int | None = None,
    steps: int | None = None,
    tiny: bool | None = None,
    speed: bool = False,
) -> None:
    """Run the quick checks on one card, or time an 8B model, or with any other flag step the presets under DeepSpeed.

    Args:
        only: Which quick checks, as in [sdpa,flex]. By default all.
        presets: Which presets, as in [costom/llama3_8b]. By default all that train one of the papers' models.
        stage: The ZeRO stage. By default 2.
        devices: How many devices. By default 1.
        steps: How many optimiser steps to take. The first is not timed. By default 4.
        tiny: Shrink the presets' models. By default they are shrunk if there is no GPU.
        speed: Time LoRA, QLoRA, the bridge and each monitor on Llama-3-8B's shape, beside TRL. It takes --tiny.
    """
    if speed:
        if any(setting is not None for setting in (only, presets, stage, devices, steps)):
            raise InputError("--speed runs its own jobs on one card, and takes no flag but --tiny.")
        measure_speed(not torch.cuda.is_available() if tiny is None else tiny)
        return
    settings = {"presets": presets, "stage": stage, "devices": devices, "steps": steps, "tiny": tiny}
    given: dict = {name: value for name, value in settings.items() if value is not None}
    if given and only:
        raise InputError(f"--only picks quick checks, and --{min(given)} steps the presets. Give one of them.")
    if given:
        step_presets(**given)
    else:
        run_checks(only or list(CHECKS))


def run_checks(names: list[str]) -> None:
    """Run the named checks, print a table and a line of JSON, and exit with 1 if any check fails."""
    if set(names) - set(CHECKS):
        raise InputError(f"Give --only from {', '.join(CHECKS)}.")
    device = Placement().torch_device
    outcomes = {}
    with TemporaryDirectory() as folder:
        context = CheckContext(device, Path(folder))
        for name in names:
            say(f"Checking {name}")
            began = time.monotonic()
            verdict, evidence = _outcome(CHECKS[name], context)
            outcomes[name] = {"verdict": verdict, "seconds": round(time.monotonic() - began), "evidence": evidence}
    where = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU, which says nothing of a GPU"
    title = f"On {where}. This job may use {in_units(host_limit())} of host memory"
    cells = [[name, *map(str, outcome.values())] for name, outcome in outcomes.items()]
    Console(width=120).print(Table(title, ["check", "verdict", "seconds", "evidence"], cells))
    print(json.dumps(outcomes))
    if any(outcome["verdict"] == "FAILED" for outcome in outcomes.values()):
        raise SystemExit(1)


def _outcome(run: Callable[[CheckContext], str], context: CheckContext) -> tuple[str, str]:
    """Run one check, and return its verdict and the evidence for it."""
    try:
        return "ok", run(context)
    except Skipped as reason:
        return "skipped", str(reason)
    except Failed as fault:
        return "FAILED", str(fault)
    except Exception as error:  # the other checks are still worth running
        traceback.print_exc()
        return "FAILED", repr(error)


if __name__ == "__main__":
    with plain_terminal():
        auto_cli(check)
