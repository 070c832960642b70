"""A callback that measures a run's throughput, its peak memory and the cost of its monitors."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch
from lightning import Callback, Trainer

from benchmarks.flops import FlopCounter, now, product_rate
from callbacks import Instrument
from datamodules.batching import Packer
from gpu_checks.context import run_recipe
from modules.backbone.kernels.flex import LEAST_WIDTH
from modules.isolation import undisturbed
from random_models import VOCABULARY
from recipes.runtime.stages import as_flags
from recipes.runtime.terminal import say

METER_FILE = "meter.json"


class StepMeter(Callback):
    """Writes a run's throughput, peak memory and `tree_error` to `meter.json` in its folder.

    The clock runs from the end of the first step to the end of the last, so loading a batch counts. Each monitor's
    time and memory are kept apart, and those of its last measurement go under `monitors`.
    """

    def setup(self, trainer: Trainer, module: Any, stage: str) -> None:
        if stage != "fit":
            return
        self.monitors: dict[str, dict[str, float]] = {}
        self.seconds = 0.0
        self.peak_bytes = 0
        self.last_step_ended: float | None = None
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, Instrument):
                callback.try_to_measure = partial(self._time_monitor, callback.name, callback.try_to_measure)

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self.counter = FlopCounter(module, only_tokens=module.backbone.compiles)
        _take_peak_bytes(module.device)  # loading is not a step

    def on_before_backward(self, *_: Any) -> None:
        self.counter.enabled = False  # so that recomputation is not counted

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        self.counter.enabled = trainer.global_step > 0
        if not self.counter.enabled:
            return
        ended = now(module.device)
        if self.last_step_ended is not None:
            self.seconds += ended - self.last_step_ended
        self.last_step_ended = ended
        self.peak_bytes = max(self.peak_bytes, _take_peak_bytes(module.device))
        self.timed = {"tokens": self.counter.tokens, "flops": self.counter.flops, "seconds": self.seconds}

    def on_fit_end(self, trainer: Trainer, module: Any) -> None:
        tiny = module.source.config.vocab_size == VOCABULARY
        peak_rate = product_rate(torch.bfloat16, trainer.strategy.root_device, 256 if tiny else None)
        seconds = self.timed["seconds"]
        metrics = {
            "tokens_per_second": self.timed["tokens"] / seconds,
            "step_seconds": seconds / (trainer.global_step - 1),
            "utilisation": self.timed["flops"] / seconds / peak_rate or None,
            "peak_gb": self.peak_bytes / 1e9,
            "tree_error": self.tree_error,
            "monitors": self.monitors,
        }
        if trainer.is_global_zero:
            Path(trainer.default_root_dir, METER_FILE).write_text(json.dumps(metrics))

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        self.tree_error = tree_error(module) if module.chat.takes_trees else None

    def _time_monitor(self, name: str, measure: Callable[[Any], dict[str, float]], host: Any) -> dict[str, float]:
        """Take a monitor's measurement, and keep its cost out of the steps'."""
        was_counting = self.last_step_ended is not None
        if was_counting:
            self.counter.enabled = False
        _take_peak_bytes(host.device)
        began = now(host.device)
        metrics = measure(host)
        seconds = now(host.device) - began
        self.monitors[name] = {"seconds": seconds, "peak_gb": _take_peak_bytes(host.device) / 1e9}
        if was_counting:
            self.counter.enabled = True
            self.seconds -= seconds
        return metrics


def _take_peak_bytes(device: torch.device) -> int:
    """Return a GPU's peak memory since the last call. On a CPU, what is resident at this moment stands in for it."""
    if device.type != "cuda":
        return psutil.Process().memory_info().rss
    peak = torch.cuda.max_memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    return peak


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


def metered_fit(recipe: str, folder: Path, *settings: dict[str, Any]) -> dict[str, Any] | None:
    """Train in a process of its own, and return `StepMeter`'s metrics with the run's `results`, or None if it fails."""
    metered = {
        "run_dir": str(folder),
        "checkpoint": {"patience": None, "export": "last"},
        "trainer.callbacks+": f"{__name__}.StepMeter",
    }
    process = run_recipe(recipe, "fit", *as_flags(*settings, metered))
    if process.returncode:
        say(process.stdout)
        return None
    metrics = json.loads((folder / METER_FILE).read_bytes())
    return metrics | {"results": json.loads((folder / "results.json").read_bytes())}


def format_cell(value: float | str | None) -> str:
    """Return a metric as a table shows it."""
    if not isinstance(value, float):
        return value or "-"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
