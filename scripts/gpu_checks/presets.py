"""Steps each training preset under DeepSpeed in bf16, with random weights in its real shape.

It downloads nothing. Each model is written to the temporary folder in turn, which takes up to 19 GB.
"""

import json
import random
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil
import torch
import yaml
from lightning import Callback, Trainer
from rich.console import Console

from benchmarks.flops import Work, now, product_rate
from datamodules import InputError
from datamodules.batching import Packer
from gpu_checks.bench import run_recipe
from modules.backbone.kernels.flex import LEAST_WIDTH
from modules.isolation import undisturbed
from random_models import SHAPES, VOCABULARY, save_random_model, shape_of
from recipes.runtime import Table
from recipes.runtime.arguments import find_presets
from recipes.runtime.stages import as_flags
from recipes.runtime.terminal import say

# The tree's error, over that of a branch which does not see its trunk. Rounding alone gives a few hundredths.
TOLERANCE = 0.25
RECIPES = ("costom", "sft", "anneal", "plansformer")
MONITORS = {
    "curvature": {"every_n_steps": 1000, "batches": 1, "batch_size": 1, "top": 1, "smallest": False},
    "curvature.dtype": "bfloat16",
    "curvature.max_products": 4,
    "probes.every_n_steps": 1000,
}


class Meter(Callback):
    """Times all steps but the first, without the monitors, and at the end compares a tree with flat rows."""

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self.work, self.seconds, self.began = Work(module), 0.0, 0.0
        module.backbone.model.get_input_embeddings().register_forward_pre_hook(lambda *_: self._begin(trainer, module))

    def _begin(self, trainer: Trainer, module: Any) -> None:
        if trainer.training and trainer.global_step and not self.began:
            self.work.on, self.began = True, now(module.device)

    def on_before_backward(self, *_: Any) -> None:
        self.work.on = False

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        if self.began:
            self.seconds, self.began = self.seconds + now(module.device) - self.began, 0.0

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        device, tiny = module.device, module.source.config.vocab_size == VOCABULARY
        on_gpu = device.type == "cuda"  # on a CPU, what is resident at the end stands in for the peak
        peak_bytes = torch.cuda.max_memory_allocated(device) if on_gpu else psutil.Process().memory_info().rss
        figures = {
            "tokens_per_second": self.work.tokens / self.seconds,
            "utilisation": self.work.flops / self.seconds / product_rate(torch.bfloat16, device, 256 if tiny else None),
            "peak_gb": peak_bytes / 1e9,
            "tree_error": tree_error(module) if module.chat.takes_trees else None,
        }
        if trainer.is_global_zero:
            Path(trainer.default_root_dir, "meter.json").write_text(json.dumps(figures))


@torch.no_grad()
def tree_error(module: Any) -> float:
    """In the final states of eight branches on one trunk, in a row that is wide enough for FlexAttention."""
    trunk, *branches = torch.randint(4, VOCABULARY, (9, LEAST_WIDTH // 8), generator=torch.Generator()).tolist()

    def states(layout: Any, start: list[int]) -> torch.Tensor:
        rows, slots = Packer(layout).pack([start + each for each in branches])
        ends = torch.tensor([own[-len(trunk) :].tolist() for own in slots]).flatten()
        return module.backbone.final_states(*module.transfer_batch_to_device((rows, ends), module.device, 0)).float()

    with undisturbed(module):
        tree, flat, alone = states("tree", trunk), states("flat", trunk), states("flat", [])
    return float((tree - flat).norm() / (alone - flat).norm())


def find_jobs() -> dict[str, dict[str, Any]]:
    paths = {f"{recipe}/{name}": path for recipe in RECIPES for name, path in find_presets(recipe).items()}
    presets = {name: yaml.safe_load(path.read_bytes()) for name, path in paths.items()}
    return {name: preset for name, preset in presets.items() if preset.get("model", {}).get("name") in SHAPES}


def run_job(job: str, preset: dict[str, Any], folder: Path, tiny: bool, trainer: dict[str, Any]) -> dict[str, Any]:
    """An annealing preset runs its SFT stage."""
    recipe, name = job.split("/")
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = save_random_model(folder / "model", shape_of(preset["model"]["name"], tiny), dtype=torch.bfloat16)
    torch.cuda.empty_cache()
    rng, length = random.Random(0), 8 if tiny else 400
    texts = [" ".join(rng.choices(["rope", "salt", "needs", "the"], k=length)) for _ in range(512)]
    rows = [{"prompt": texts[0], "completion": text} for text in texts]
    labelled = [row | {"label": n % 2, "group": n} for n, row in enumerate(rows[:24])]
    for file, own in {"rows.json": rows, "labelled.json": labelled}.items():
        (folder / file).write_text(json.dumps(own))
    files = {"path": str(folder / "rows.json"), "probe_path": str(folder / "labelled.json"), "val_fraction": 0}
    data = {
        "costom": {"source": "builtin", "builtin_sizes": [64, 8, 0]},
        "plansformer": {"counts": [512, 8, 0, 0]},
    }.get(recipe, files)
    if recipe in ("sft", "anneal"):  # whose `fit` would end by writing replies
        trainer = trainer | {"limit_predict_batches": 0}
    given = [{"model": preset["model"]}, preset["sft"]] if recipe == "anneal" else [{"preset": name}]
    own = {"model.name": model, "data": data, "trainer": trainer, "run_dir": str(folder / "run")}
    unsaved = {"checkpoint": {"patience": None, "export": "last"}, "trainer.callbacks+": "gpu_checks.presets.Meter"}
    say(f"Stepping {job}")
    process = run_recipe(recipe.replace("anneal", "sft"), "fit", *as_flags(*given, own, unsaved, MONITORS))
    if process.returncode:
        say(process.stdout)
        return {"verdict": "FAILED: see above"}
    figures, results = (json.loads((folder / "run" / file).read_bytes()) for file in ("meter.json", "results.json"))
    watched = "curvature/lambda_max" in results and any(key.startswith("probes/") for key in results)
    faults = {"a monitor gave nothing": not watched, "tree differs": not (figures["tree_error"] or 0) < TOLERANCE}
    return figures | {"verdict": next((f"FAILED: {fault}" for fault, found in faults.items() if found), "ok")}


def step_presets(
    presets: list[str] | None = None, stage: int = 2, devices: int = 1, steps: int = 4, tiny: bool | None = None
) -> None:
    """Print each rank's tokens a second, its share of the matrix-product rate, and its peak memory."""
    jobs, found, tiny = find_jobs(), {}, not torch.cuda.is_available() if tiny is None else tiny
    if set(presets or ()) - set(jobs) or steps < 2:
        raise InputError(f"Give --steps 2 or more, and --presets from {', '.join(jobs)}.")
    trainer = {"strategy": f"deepspeed_stage_{stage}", "devices": devices, "precision": "bf16-mixed"}
    trainer |= {"max_steps": steps, "limit_val_batches": 0}
    for job in presets or jobs:
        with TemporaryDirectory() as folder:
            found[job] = run_job(job, jobs[job], Path(folder), tiny, trainer)
    keys = ["tokens_per_second", "utilisation", "peak_gb", "tree_error", "verdict"]
    cells = [[job, *(_cell(own.get(key)) for key in keys)] for job, own in found.items()]
    title = f"{'Tiny' if tiny else 'Real'} shapes, ZeRO {stage} on {devices}"
    Console(width=100).print(Table(title, ["preset", "tokens/s", "utilisation", "peak GB", "tree error", ""], cells))
    print(json.dumps(found))
    if any(own["verdict"] != "ok" for own in found.values()):
        raise SystemExit(1)


def _cell(value: float | str | None) -> str:
    return (f"{value:,.0f}" if value >= 100 else f"{value:.2g}") if isinstance(value, float) else value or "-"
