"""The time and the memory of a training run in a process of its own."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from lightning import Callback, Trainer

from benchmarks.flops import Work

SCRIPTS = Path(__file__).parents[1]


@dataclass(frozen=True)
class Cost:
    seconds: float
    gigabytes: float
    flops: float  # 0 for a peer


class Stopwatch(Callback):
    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self.work = Work(module)
        self.work.on, self.began = True, time.perf_counter()

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        Path(trainer.default_root_dir, "seconds").write_text(str(time.perf_counter() - self.began))
        Path(trainer.default_root_dir, "flops").write_text(str(self.work.flops))


def timed_fit(recipe: str, bf16: bool, *flags: str) -> list[str]:
    """The arguments for `measure` that train on all rows, on a CPU, and save no checkpoint."""
    common = ["--run_dir={out}", "--data.path={data}", "--data.val_fraction=0", "--trainer.accelerator=cpu"]
    common += [f"--trainer.precision={'bf16-mixed' if bf16 else '32-true'}", "--trainer.enable_checkpointing=false"]
    return ["-m", f"recipes.{recipe}", "fit", *common, f"--trainer.callbacks+={__name__}.Stopwatch", *flags]


def measure(label: str, rows: list[Any], arguments: list[str], *first_on_path: Path) -> Cost:
    """The training loop's time, and the whole process's peak resident memory."""
    with TemporaryDirectory() as folder, (log := Path(folder, "log")).open("w") as output:
        (data := Path(folder, "rows.json")).write_text(json.dumps(rows))
        command = [each.replace("{data}", str(data)).replace("{out}", f"{folder}/out") for each in arguments]
        variables = {name: value for name, value in os.environ.items() if not name.endswith("CACHE_CAPACITY")}  # ours
        variables |= {"PYTHONPATH": os.pathsep.join(map(str, [*first_on_path, SCRIPTS.parent, SCRIPTS]))}
        variables.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # a recipe turns huge pages on, so a peer gets them too
        process = subprocess.Popen([sys.executable, *command], stdout=output, stderr=output, env=variables)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise RuntimeError(f"{label} failed:\n{log.read_text()[-3000:]}")
        seconds, flops = (Path(folder, "out", name) for name in ("seconds", "flops"))
        cost = Cost(
            float(seconds.read_text()), peak_bytes(usage) / 1e9, float(flops.read_text()) if flops.exists() else 0
        )
    print(f"{label}: {cost.seconds:.1f} s, {len(rows) / cost.seconds:.2f} rows/s, {cost.gigabytes:.2f} GB", flush=True)
    return cost


def peak_bytes(usage: Any) -> int:
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
