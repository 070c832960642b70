"""Measure the time and the memory of a training run in a process of its own."""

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

from benchmarks.flops import FlopCounter

SCRIPTS = Path(__file__).parents[1]
TRL_PROGRAM = str(SCRIPTS / "benchmarks/trl_trainers.py")


@dataclass(frozen=True)
class Cost:
    """The training loop's time and FLOPs, and the whole process's peak resident memory."""

    seconds: float
    gigabytes: float
    flops: float  # 0 for another library, whose FLOPs are not counted


class Stopwatch(Callback):
    """Writes the training loop's seconds and FLOPs into the run folder, for `measure` to read."""

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self.counter = FlopCounter(module)
        self.counter.enabled = True
        self.began = time.perf_counter()

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        Path(trainer.default_root_dir, "seconds").write_text(str(time.perf_counter() - self.began))
        Path(trainer.default_root_dir, "flops").write_text(str(self.counter.flops))


def timed_fit(recipe: str, bf16: bool, *flags: str) -> list[str]:
    """Return the arguments with which `measure` trains a recipe on all rows, on a CPU, and saves no checkpoint."""
    fixed_flags = [
        "--run_dir={out}",
        "--data.path={data}",
        "--data.val_fraction=0",
        "--trainer.accelerator=cpu",
        f"--trainer.precision={'bf16-mixed' if bf16 else '32-true'}",
        "--trainer.enable_checkpointing=false",
        f"--trainer.callbacks+={__name__}.Stopwatch",
    ]
    return ["-m", f"recipes.{recipe}", "fit", *fixed_flags, *flags]


def measure(label: str, rows: list[Any], arguments: list[str], *first_on_path: Path) -> Cost:
    """Run Python with `arguments`, and print and return the cost of its training.

    In the arguments, `{data}` stands for a file of `rows`, and `{out}` for the folder in which the program must leave
    a file `seconds`. The folders in `first_on_path` go at the front of its PYTHONPATH.
    """
    with TemporaryDirectory() as folder:
        data = Path(folder, "rows.json")
        data.write_text(json.dumps(rows))
        out = Path(folder, "out")
        command = [argument.replace("{data}", str(data)).replace("{out}", str(out)) for argument in arguments]
        log = Path(folder, "log")
        with log.open("w") as output:
            environment = _environment(first_on_path)
            process = subprocess.Popen([sys.executable, *command], stdout=output, stderr=output, env=environment)
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise RuntimeError(f"{label} failed:\n{log.read_text()[-3000:]}")
        seconds = float((out / "seconds").read_text())
        flops = float((out / "flops").read_text()) if (out / "flops").exists() else 0
    cost = Cost(seconds, _peak_bytes(usage) / 1e9, flops)
    print(f"{label}: {cost.seconds:.1f} s, {len(rows) / cost.seconds:.2f} rows/s, {cost.gigabytes:.2f} GB", flush=True)
    return cost


def compare_costs(glassfit: Cost, peers: dict[str, Cost], prefix: str = "") -> dict[str, Any]:
    """Return the ratios of the peer's least time and least memory to glassfit's, and which way was its fastest."""
    fastest = min(peers, key=lambda name: peers[name].seconds)
    return {
        f"{prefix}peer_best": fastest,
        f"{prefix}memory_ratio": round(min(cost.gigabytes for cost in peers.values()) / glassfit.gigabytes, 2),
        f"{prefix}ratio": round(peers[fastest].seconds / glassfit.seconds, 2),
    }


def search_path(*first: Path) -> str:
    """Return a PYTHONPATH with these folders, this checkout and its scripts, before any that is set already."""
    folders = [*first, SCRIPTS.parent, SCRIPTS, os.environ.get("PYTHONPATH")]
    return os.pathsep.join(str(folder) for folder in folders if folder)


def _environment(first_on_path: tuple[Path, ...]) -> dict[str, str]:
    # `plain_terminal` has limited oneDNN's caches in this process. Another library must not inherit those limits.
    environment = {name: value for name, value in os.environ.items() if not name.endswith("CACHE_CAPACITY")}
    environment["PYTHONPATH"] = search_path(*first_on_path)
    environment.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # a recipe turns huge pages on, so the others get them too
    return environment


def _peak_bytes(usage: Any) -> int:
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
