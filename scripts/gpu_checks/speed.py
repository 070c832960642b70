"""Time LoRA, QLoRA and the bridge on random weights in Llama-3-8B's shape, with TRL beside them and each monitor."""

import json
import math
import random
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from rich.console import Console

from benchmarks.processes import TRL_PROGRAM
from gpu_checks.meter import format_cell, metered_fit
from modules.backbone import ModelSource
from modules.steering import Steering
from random_models import save_in_real_shape
from recipes.runtime import Table
from recipes.runtime.terminal import say

MODEL = "meta-llama/Meta-Llama-3-8B-Instruct"
ROW_TOKENS = 4096
STEPS = 12  # the first is not timed
COMPILED = ", compiled"
ALIKE = {"train/loss": 0.02, "train/grad_norm": 0.1}  # relative; rounding alone gives a few thousandths
PROBED_ROWS = 256
SHORT_TOKENS = 64  # in a probed row, and in one that the curvature is measured on


class Jobs:
    """A model with random weights and rows of random words, and the runs that are timed on them."""

    def __init__(self, folder: Path, tiny: bool) -> None:
        self.folder = folder
        self.model = save_in_real_shape(folder / "model", MODEL, tiny)
        self.source = ModelSource(self.model)
        self.row_tokens = 2 * SHORT_TOKENS if tiny else ROW_TOKENS
        self.steps = 2 if tiny else STEPS
        self.trainer = {"devices": 1, "precision": "bf16-mixed", "max_steps": self.steps, "limit_val_batches": 0}
        self.rows = self._write_rows("rows.json", self.steps, self.row_tokens)

    def sft(self, name: str, *settings: dict[str, Any]) -> dict[str, Any] | None:
        """Train a rank-16 adapter with AdamW on one row a step, without gradient checkpointing."""
        data = {"path": self.rows, "batch_size": 1, "max_length": self.row_tokens}
        data["val_path"] = self._write_rows("short.json", 8, SHORT_TOKENS)  # the curvature is measured on these
        fixed = {"model": {"name": self.model}, "data": data, "trainer": self.trainer}
        return metered_fit("sft", self.folder / name, fixed, {"trainer.limit_predict_batches": 0}, *settings)

    def bridge(self) -> dict[str, Any] | None:
        """Train CoSToM's bridge with the paper's layers, on 8 built-in dialogues a step."""
        model = {"name": self.model, "read_layer": 2, "write_layer": 0, "anchor": 0, "optimizer": "adamw", "lr": 1e-4}
        data = {"source": "builtin", "builtin_sizes": [8 * self.steps, 8, 0], "batch_size": 8}
        unmonitored = {"curvature.every_n_steps": 0, "probes.every_n_steps": 0}
        settings = {"model": model, "data": data, "trainer": self.trainer}
        return metered_fit("costom", self.folder / "bridge", settings, unmonitored)

    def trl(self, tuning: str) -> dict[str, Any] | None:
        """Train as `sft` does with TRL's SFTTrainer, on Liger's kernels if they are installed."""
        folder = self.folder / f"trl_{tuning}"
        on_gpu = torch.cuda.is_available()
        settings = {
            "output_dir": str(folder),
            "bf16": True,
            "use_cpu": not on_gpu,
            "per_device_train_batch_size": 1,
            "max_length": self.row_tokens,
            "use_liger_kernel": on_gpu and bool(find_spec("liger_kernel")),
            "quantised": tuning == "qlora",
        }
        command = [sys.executable, TRL_PROGRAM, "sft", self.model, self.rows, json.dumps(settings)]
        process = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        if process.returncode:
            say(process.stdout)
            return None
        metrics = json.loads((folder / "steps.json").read_bytes())
        return metrics | {"tokens_per_second": self.row_tokens / metrics["step_seconds"]}

    def monitors(self) -> dict[str, Any]:
        """Return the settings of all three monitors, which measure before the first step and after the last."""
        vector = self.folder / "trait.safetensors"
        direction = torch.randn(self.source.config.hidden_size)
        Steering({self.source.depth // 2: direction}, self.model, self.model).save(vector)
        curvature = {"batches": 1, "batch_size": 1, "top": 1, "smallest": False, "max_products": 10}
        return {
            "data.probe_path": self._write_rows("labelled.json", PROBED_ROWS, SHORT_TOKENS, labelled=True),
            "probes.every_n_steps": 1000,
            "curvature": curvature | {"every_n_steps": 1000},
            "traits": {"paths": [str(vector)], "every_n_steps": 1000},
        }

    def _write_rows(self, name: str, count: int, tokens: int, labelled: bool = False) -> str:
        """Write rows of random words, of `tokens` tokens with their first and last, and return the file's path."""
        tokenizer = self.source.chat.tokenizer
        pieces = [tokenizer.decode([token]) for token in range(len(tokenizer))]
        words = [piece for piece in pieces if piece[0] == " " and piece[1:].isalpha()]
        words = [word for word in words if len(tokenizer.encode(word, add_special_tokens=False)) == 1]
        rng = random.Random(name)
        rows: list[dict[str, Any]] = [{"text": "".join(rng.choices(words, k=tokens - 2))} for _ in range(count)]
        if labelled:
            rows = [row | {"label": index % 2, "group": index} for index, row in enumerate(rows)]
        (self.folder / name).write_text(json.dumps(rows))
        return str(self.folder / name)


def measure_speed(tiny: bool) -> None:
    """Print each job's throughput and memory, and each monitor's cost. Exit with 1 if a job fails."""
    outcomes: dict[str, Any] = {}
    with TemporaryDirectory() as folder:
        jobs = Jobs(Path(folder), tiny)
        runs = {
            "LoRA": lambda: jobs.sft("lora", jobs.monitors()),
            "LoRA, compiled": lambda: jobs.sft("compiled", {"model.compile": not tiny}),
            "LoRA, TRL": lambda: jobs.trl("lora"),
            "QLoRA": lambda: jobs.sft("qlora", {"model.tuning": "qlora"}),
            "QLoRA, compiled": lambda: jobs.sft("compiled_qlora", {"model.tuning": "qlora", "model.compile": not tiny}),
            "QLoRA, TRL": lambda: jobs.trl("qlora"),
            "bridge": jobs.bridge,
        }
        for name, run in runs.items():
            say(f"Timing {name}")
            outcomes[name] = run()
    results = {name: outcome.pop("results", {}) for name, outcome in outcomes.items() if outcome}
    failed = [name for name, outcome in outcomes.items() if not outcome]
    failed += [key.removesuffix("/failed") for key in results.get("LoRA", {}) if key.endswith("/failed")]
    failed += [name for name in results if name.endswith(COMPILED) and not _trains_alike(results, name)]
    _print_tables(outcomes, tiny)
    for name, ended in results.items():
        outcomes[name] |= {key: ended[key] for key in ALIKE if key in ended}
    print(json.dumps(outcomes))
    if failed:
        raise SystemExit(f"Failed: {', '.join(failed)}.")


def _trains_alike(results: dict[str, dict[str, float]], name: str) -> bool:
    """Return whether a compiled job ends at its plain twin's loss and gradient. A wrong graph can be a fast one."""
    plain = results.get(name.removesuffix(COMPILED), {})
    return all(math.isclose(results[name][key], plain.get(key, 0), rel_tol=bound) for key, bound in ALIKE.items())


def _print_tables(outcomes: dict[str, Any], tiny: bool) -> None:
    console = Console(width=100)
    where = torch.cuda.get_device_name() if torch.cuda.is_available() else "the CPU"
    keys = ["tokens_per_second", "step_seconds", "utilisation", "peak_gb"]
    rows = [[name, *(format_cell((outcome or {}).get(key)) for key in keys)] for name, outcome in outcomes.items()]
    title = f"{'A tiny Llama' if tiny else 'Llama-3-8B'} on {where}"
    console.print(Table(title, ["job", "tokens/s", "seconds a step", "utilisation", "peak GB"], rows))
    if lora := outcomes["LoRA"]:
        costs = [
            [name, *map(format_cell, (cost["seconds"], cost["seconds"] / lora["step_seconds"], cost["peak_gb"]))]
            for name, cost in lora["monitors"].items()
        ]
        console.print(Table("One measurement under LoRA", ["monitor", "seconds", "in steps", "peak GB"], costs))
