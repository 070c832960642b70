"""Take a few steps of each training preset under DeepSpeed in bf16, with random weights in its real shape.

This downloads nothing. Each model is written to the temporary folder in turn, which takes up to 19 GB.
"""

import json
import random
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import yaml
from rich.console import Console

from datamodules import InputError
from gpu_checks.meter import format_cell, metered_fit
from random_models import SHAPES, save_in_real_shape
from recipes.runtime import Table
from recipes.runtime.arguments import find_presets
from recipes.runtime.terminal import say

TOLERANCE = 0.25  # for `tree_error`; rounding alone gives a few hundredths
RECIPES = ("costom", "sft", "anneal", "plansformer")
MONITORS = {
    "curvature": {"every_n_steps": 1000, "batches": 1, "batch_size": 1, "top": 1, "smallest": False},
    "curvature.dtype": "bfloat16",
    "curvature.max_products": 4,
    "probes.every_n_steps": 1000,
}


def find_jobs() -> dict[str, dict[str, Any]]:
    """Return the settings of each preset that trains one of the papers' models, by `<recipe>/<preset>`."""
    jobs = {}
    for recipe in RECIPES:
        for name, path in find_presets(recipe).items():
            preset = yaml.safe_load(path.read_bytes())
            if preset.get("model", {}).get("name") in SHAPES:
                jobs[f"{recipe}/{name}"] = preset
    return jobs


def run_job(job: str, preset: dict[str, Any], folder: Path, tiny: bool, trainer: dict[str, Any]) -> dict[str, Any]:
    """Train one preset in a process of its own, and return `StepMeter`'s metrics with a verdict."""
    recipe, name = job.split("/")
    preset_settings = [{"preset": name}]
    if recipe == "anneal":  # only its SFT stage is run
        recipe = "sft"
        preset_settings = [{"model": preset["model"]}, preset["sft"]]
    if recipe == "sft":  # its `fit` would end by writing replies
        trainer = trainer | {"limit_predict_batches": 0}

    model = save_in_real_shape(folder / "model", preset["model"]["name"], tiny)
    overrides = {"model.name": model, "data": _prepare_data(recipe, folder, tiny), "trainer": trainer}
    say(f"Stepping {job}")
    metrics = metered_fit(recipe, folder / "run", *preset_settings, overrides, MONITORS)
    return {"verdict": "FAILED: see above"} if metrics is None else metrics | {"verdict": _judge(metrics)}


def _prepare_data(recipe: str, folder: Path, tiny: bool) -> dict[str, Any]:
    """Return a recipe's data settings. For SFT, first write random rows to train on and labelled ones to probe."""
    if recipe == "costom":
        return {"source": "builtin", "builtin_sizes": [64, 8, 0]}
    if recipe == "plansformer":
        return {"counts": [512, 8, 0, 0]}
    rng = random.Random(0)
    words = 8 if tiny else 400
    texts = [" ".join(rng.choices(["rope", "salt", "needs", "the"], k=words)) for _ in range(512)]
    rows = [{"prompt": texts[0], "completion": text} for text in texts]
    labelled = [row | {"label": index % 2, "group": index} for index, row in enumerate(rows[:24])]
    (folder / "rows.json").write_text(json.dumps(rows))
    (folder / "labelled.json").write_text(json.dumps(labelled))
    return {"path": str(folder / "rows.json"), "probe_path": str(folder / "labelled.json"), "val_fraction": 0}


def _judge(metrics: dict[str, Any]) -> str:
    results = metrics.pop("results")
    if "curvature/lambda_max" not in results or not any(key.startswith("probes/") for key in results):
        return "FAILED: a monitor gave nothing"
    if metrics["tree_error"] is not None and not metrics["tree_error"] < TOLERANCE:  # a NaN fails too
        return "FAILED: tree differs"
    return "ok"


def step_presets(
    presets: list[str] | None = None, stage: int = 2, devices: int = 1, steps: int = 4, tiny: bool | None = None
) -> None:
    """Step the presets, and print the first rank's throughput and peak memory. Exit with 1 if any preset fails."""
    jobs = find_jobs()
    if tiny is None:
        tiny = not torch.cuda.is_available()
    if set(presets or ()) - set(jobs) or steps < 2:
        raise InputError(f"Give --steps 2 or more, and --presets from {', '.join(jobs)}.")
    trainer = {
        "strategy": f"deepspeed_stage_{stage}",
        "devices": devices,
        "precision": "bf16-mixed",
        "max_steps": steps,
        "limit_val_batches": 0,
    }
    outcomes = {}
    for job in presets or jobs:
        with TemporaryDirectory() as folder:
            outcomes[job] = run_job(job, jobs[job], Path(folder), tiny, trainer)

    keys = ["tokens_per_second", "utilisation", "peak_gb", "tree_error", "verdict"]
    rows = []
    for job, outcome in outcomes.items():
        rows.append([job, *(format_cell(outcome.get(key)) for key in keys)])
    title = f"{'Tiny' if tiny else 'Real'} shapes, ZeRO {stage} on {devices}"
    Console(width=100).print(Table(title, ["preset", "tokens/s", "utilisation", "peak GB", "tree error", ""], rows))
    print(json.dumps(outcomes))
    if any(outcome["verdict"] != "ok" for outcome in outcomes.values()):
        raise SystemExit(1)
