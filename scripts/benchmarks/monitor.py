"""What the curvature monitor adds to a fine-tune: memory on a large model, and time for the critical learning rate."""

import json
import random
import re
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import torch
from lightning import Callback, Trainer

from benchmarks.inputs import read_instructions
from benchmarks.processes import measure, timed_fit
from callbacks import HessianMonitor
from modules.backbone.source import DEFAULT_MODEL
from modules.ranks import gather_in_order
from random_models import save_random_model, shape_of

_WAYS = {
    "alone": [],
    "qlora": ["--model.tuning=qlora"],
    "zero3": ["--trainer.strategy=deepspeed_stage_3", "--trainer.devices=2"],
}


class Gauge(Callback):
    """Writes the peak memory of training, without that of loading, and the time of each step and measurement.

    It must come before the monitor among the callbacks, and reads Linux's /proc.
    """

    def __init__(self, path: str) -> None:
        self.path = Path(path)
        self.measurements: list[float] = []

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        self.monitor = next(each for each in trainer.callbacks if isinstance(each, HessianMonitor))
        try_to_measure = self.monitor.try_to_measure

        def timed(host: Any) -> dict[str, float]:
            began = time.perf_counter()
            metrics = try_to_measure(host)
            self.measurements.append(time.perf_counter() - began)
            return metrics

        self.monitor.try_to_measure = timed
        self.began = time.perf_counter()

    def teardown(self, trainer: Trainer, module: Any, stage: str) -> None:
        if stage != "fit":
            return
        if self.monitor.failures:
            raise RuntimeError(f"A measurement failed: {self.monitor.failures}")
        peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
        figures = {
            "peak": max(gather_in_order([[peak]])),
            "seconds": time.perf_counter() - self.began,
            "measurements": self.measurements,
        }
        if trainer.is_global_zero:
            self.path.write_text(json.dumps(figures))


def _gauge_fit(label: str, rows: list[Any], bf16: bool, *flags: str) -> dict[str, Any]:
    with TemporaryDirectory() as folder:
        path = Path(folder, "gauge.json")
        gauge = [f"--trainer.callbacks+={__name__}.Gauge", f"--trainer.callbacks.path={path}"]
        measure(label, rows, timed_fit("sft", bf16, *gauge, *flags))
        return json.loads(path.read_text())


def monitor_memory(
    shape: str = "meta-llama/Llama-3.2-1B-Instruct", ways: tuple[str, ...] = ("alone", "zero3"), tiny: bool = False
) -> dict[str, float]:
    """Compare each rank's peak memory with and without the monitor, for a rank-8 adapter on random bf16 weights.

    A `share` is the extra memory, the search's own vectors included, over the size of the bf16 weights.

    Args:
        shape: The hub model whose shape to take.
        ways: Any of `alone`, `qlora`, and `zero3` on two ranks.
        tiny: Take a tiny model of that architecture.
    """
    rows = [{"text": f"Bo needs {count} ropes and the salt, and Ana is at the lake."} for count in range(2)]
    search = {"every_n_steps": 1, "batches": 1, "batch_size": 1, "top": 1, "smallest": False, "max_products": 2}
    figures = {}
    with TemporaryDirectory() as folder:
        save_random_model(Path(folder), shape_of(shape, tiny), dtype=torch.bfloat16)
        weights = sum(path.stat().st_size for path in Path(folder).glob("*.safetensors"))
        figures["weights_gb"] = weights / 1e9
        flags = [f"--model.name={folder}", "--model.lora_rank=8", "--data.batch_size=1", "--trainer.max_steps=1"]
        for way in ways:
            unwatched = _gauge_fit(f"{way}, unwatched", rows, True, *flags, *_WAYS[way])
            watched = _gauge_fit(
                f"{way}, watched", rows, True, *flags, *_WAYS[way], f"--config={json.dumps({'curvature': search})}"
            )
            figures[f"{way}_without_gb"] = unwatched["peak"] / 1e9
            figures[f"{way}_with_gb"] = watched["peak"] / 1e9
            figures[f"{way}_share"] = (watched["peak"] - unwatched["peak"]) / weights
    return {name: round(value, 2) for name, value in figures.items()}


def monitor_time(
    path: str | None = None, model: str = DEFAULT_MODEL, steps: int = 100, batches: int = 2
) -> dict[str, float]:
    """Time the critical learning rate, measured every 50 steps of SFT in float32 on batches of 8 rows.

    `share` is a measurement's part in the time of a long run. `share_of_this_run` also counts the first and the last.

    Args:
        path: A file of instructions. By default the preferences set under GLASSFIT_TEST_DATA.
        model: A hub id or a local folder.
        steps: The run's length.
        batches: How many batches of 4 rows the monitor takes.
    """
    examples = read_instructions(path)
    random.Random(0).shuffle(examples)
    rows = [{"messages": example.messages} for example in examples]
    monitor = ["--curvature.every_n_steps=50", "--curvature.top=0", f"--curvature.batches={batches}"]
    gauged = _gauge_fit("watched", rows, False, f"--model.name={model}", f"--trainer.max_steps={steps}", *monitor)
    measuring = sum(gauged["measurements"])
    measurement = median(gauged["measurements"])
    step = (gauged["seconds"] - measuring) / steps
    figures = {"step_seconds": step, "measurement_seconds": measurement}
    figures |= {"share": measurement / (measurement + 50 * step), "share_of_this_run": measuring / gauged["seconds"]}
    return {name: round(value, 3) for name, value in figures.items()}
