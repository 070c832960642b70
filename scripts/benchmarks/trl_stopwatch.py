"""A stopwatch for TRL's trainers. It loads nothing of glassfit."""

import json
import time
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback


class Stopwatch(TrainerCallback):
    """Writes the training loop's time to the file `seconds` in the output folder.

    `steps.json` gets the mean time of all steps but the first, and on a GPU their peak memory.
    """

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.began = time.perf_counter()
        self.step_ends: list[float] = []

    def on_step_end(self, config: Any, *args: Any, **kwargs: Any) -> None:
        if config.device.type == "cuda":
            torch.cuda.synchronize()
            if not self.step_ends:
                torch.cuda.reset_peak_memory_stats()
        self.step_ends.append(time.perf_counter())

    def on_train_end(self, config: Any, *args: Any, **kwargs: Any) -> None:
        Path(config.output_dir, "seconds").write_text(str(time.perf_counter() - self.began))
        steps = {
            "step_seconds": (self.step_ends[-1] - self.step_ends[0]) / max(1, len(self.step_ends) - 1),
            "peak_gb": torch.cuda.max_memory_allocated() / 1e9 if config.device.type == "cuda" else None,
        }
        Path(config.output_dir, "steps.json").write_text(json.dumps(steps))
