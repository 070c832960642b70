"""Take a few steps of each training preset under DeepSpeed in bf16, with random weights in its real shape.

This downloads nothing. Each model is written to the temporary folder in turn, which takes up to 19 GB.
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

from benchmarks.flops import FlopCounter, now, product_rate
from datamodules import InputError
from datamodules.batching import Packer
from gpu_checks.context import run_recipe
from modules.backbone.kernels.flex import LEAST_WIDTH
from modules.isolation import undisturbed
from random_models import SHAPES, VOCABULARY, save_random_model, shape_of
from recipes.runtime import Table
from recipes.runtime.arguments import find_presets
from recipes.runtime.stages import as_flags
from recipes.runtime.terminal import say

TOLERANCE = 0.25  # for `tree_error`; rounding alone gives a few hundredths
RECIPES = ("costom", "sft", "anneal", "plansformer")
MONITORS = {
    "curvature": {"every_n_steps": 1000, "batches": 1, "batch_size": 1, "top": 1, "smallest": False},
    "curvature.dtype": "bfloat16",
    "curvature.max_products": 4,
    "probes.every_n_steps": 1000,
}


class StepMeter(Callback):
    """Writes a run's throughput, peak memory and `tree_error` to `meter.json` in its folder.

    All steps but the first are timed, without the monitors: the clock starts at a step's first training forward pass.
    """

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self.counter = FlopCounter(module)
        self.seconds = 0.0
        self.began: float | None = None
        embedding = module.backbone.model.get_input_embeddings()
        embedding.register_forward_pre_hook(lambda *_: self._start_clock(trainer, module))

    def _start_clock(self, trainer: Trainer, module: Any) -> None:
        if trainer.training and trainer.global_step > 0 and self.began is None:
            self.counter.enabled = True
            self.began = now(module.device)

    def on_before_backward(self, *_: Any) -> None:
        self.counter.enabled = False  # so that recomputation is not counted

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        if self.began is not None:
            self.seconds += now(module.device) - self.began
            self.began = None

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        peak_bytes = _peak_bytes(module.device)
        tiny = module.source.config.vocab_size == VOCABULARY
        peak_rate = product_rate(torch.bfloat16, module.device, 256 if tiny else None)
        metrics = {
            "tokens_per_second": self.counter.tokens / self.seconds,
            "utilisation": self.counter.flops / self.seconds / peak_rate,
            "peak_gb": peak_bytes / 1e9,
            "tree_error": tree_error(module) if module.chat.takes_trees else None,
        }
        if trainer.is_global_zero:
            Path(trainer.default_root_dir, "meter.json").write_text(json.dumps(metrics))


def _peak_bytes(device: torch.device) -> int:
    """Return a GPU's peak memory. On a CPU, what is resident at this moment stands in for the peak."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return psutil.Process().memory_info().rss


@torch.no_grad()
def tree_error(module: Any) -> float:
    """Return how far a prefix tree's final states are from those of flat rows.

    The unit is the error of branches that do not see their trunk at all. The tree has eight branches on one trunk, in
    a row that is wide enough for FlexAttention.
    """
    length = LEAST_WIDTH // 8
    trunk, *branches = torch.randint(4, VOCABULARY, (9, length), generator=torch.Generator()).tolist()

    def branch_states(layout: Any, prefix: list[int]) -> torch.Tensor:
        rows, slots = Packer(layout).pack([prefix + branch for branch in branches])
        branch_slots = torch.tensor([text_slots[-length:].tolist() for text_slots in slots]).flatten()
        inputs = module.transfer_batch_to_device((rows, branch_slots), module.device, 0)
        return module.backbone.final_states(*inputs).float()

    with undisturbed(module):
        tree = branch_states("tree", trunk)
        flat = branch_states("flat", trunk)
        without_trunk = branch_states("flat", [])
    return float((tree - flat).norm() / (without_trunk - flat).norm())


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

    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = save_random_model(folder / "model", shape_of(preset["model"]["name"], tiny), dtype=torch.bfloat16)
    torch.cuda.empty_cache()
    overrides = {
        "model.name": model,
        "data": _prepare_data(recipe, folder, tiny),
        "trainer": trainer,
        "run_dir": str(folder / "run"),
        "checkpoint": {"patience": None, "export": "last"},
        "trainer.callbacks+": "gpu_checks.presets.StepMeter",
    }
    say(f"Stepping {job}")
    process = run_recipe(recipe, "fit", *as_flags(*preset_settings, overrides, MONITORS))
    if process.returncode:
        say(process.stdout)
        return {"verdict": "FAILED: see above"}
    metrics = json.loads((folder / "run/meter.json").read_bytes())
    results = json.loads((folder / "run/results.json").read_bytes())
    return metrics | {"verdict": _judge(metrics, results)}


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


def _judge(metrics: dict[str, Any], results: dict[str, float]) -> str:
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
        rows.append([job, *(_format_cell(outcome.get(key)) for key in keys)])
    title = f"{'Tiny' if tiny else 'Real'} shapes, ZeRO {stage} on {devices}"
    Console(width=100).print(Table(title, ["preset", "tokens/s", "utilisation", "peak GB", "tree error", ""], rows))
    print(json.dumps(outcomes))
    if any(outcome["verdict"] != "ok" for outcome in outcomes.values()):
        raise SystemExit(1)


def _format_cell(value: float | str | None) -> str:
    if not isinstance(value, float):
        return value or "-"
    return f"{value:,.0f}" if value >= 100 else f"{value:.2g}"
