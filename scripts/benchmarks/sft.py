"""An epoch of `python -m recipes.sft fit` against one of TRL's SFTTrainer, each in a process of its own."""

import json
import os
import random
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import torch
from lightning import Callback, Trainer

from benchmarks import public_file
from datamodules import InputError
from datamodules.records import Files
from datamodules.sft.reading import read_examples
from modules.backbone import ModelSource

SCRIPTS = Path(__file__).parents[1]
BATCH, LONG_BATCH, LONG_ROWS, LONG_TOKENS = 8, 2, 16, 1024
Arrangement = Literal["padded", "by_length", "padding_free", "packed"]


@dataclass(frozen=True)
class Cost:
    seconds: float
    gigabytes: float


class Stopwatch(Callback):
    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self.began = time.perf_counter()

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        Path(trainer.default_root_dir, "seconds").write_text(str(time.perf_counter() - self.began))


def sft(
    path: str | None = None,
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    rows: int | None = None,
    bf16: bool | None = None,
    arrangements: tuple[Arrangement, ...] = ("by_length", "padding_free", "packed"),
) -> dict[str, Any]:
    """Train a rank-16 adapter with AdamW on a CPU: on short instructions, a tenth of those, and long unshared text.

    Args:
        path: A file of instructions. By default the preferences set under GLASSFIT_TEST_DATA or ../shared/data.
        model: The model.
        rows: How many to draw from the file. By default all.
        bf16: For both sides. By default if the CPU has it, since both are then faster with it.
        arrangements: TRL's ways of batching. The fastest sets the time to beat, and the smallest the memory.
            `padded`, its own default, only pads more than `by_length`.
    """
    if not (path := path or public_file("preferences/instruction-data-with-preference.json")):
        raise InputError("Pass --path a file of instructions.")
    bf16 = torch.cpu._is_avx512_bf16_supported() if bf16 is None else bf16
    examples = read_examples(Files(), path)
    examples = random.Random(0).sample(examples, rows or len(examples))
    short = [{"prompt": each.messages[:-1], "completion": each.messages[-1:]} for each in examples]
    tokenizer = ModelSource(model).chat.tokenizer
    lengths = [len(tokenizer.apply_chat_template(each.messages)["input_ids"]) for each in examples]
    ids = tokenizer.encode(" ".join(text for each in examples for text in each.texts), verbose=False) * LONG_ROWS
    long = [{"text": tokenizer.decode(ids[n * LONG_TOKENS :][: LONG_TOKENS - 8])} for n in range(LONG_ROWS)]
    settings = {
        "padded": {},
        "by_length": {"train_sampling_strategy": "group_by_length"},
        "padding_free": {"padding_free": True, "max_length": None},
        # Four packs a step, of two rows each on average, but none so short that a row is cut.
        "packed": {
            "packing": True,
            "max_length": max(*lengths, 2 * sum(lengths) // len(lengths)),
            "per_device_train_batch_size": BATCH // 2,
        },
    }

    def ours(label: str, data: list[Any], batch: int) -> Cost:
        flags = [f"--model.name={model}", "--data.path={data}", "--data.val_fraction=0", f"--data.batch_size={batch}"]
        flags += ["--trainer.accelerator=cpu", f"--trainer.precision={'bf16-mixed' if bf16 else '32-true'}"]
        flags += ["--trainer.enable_checkpointing=false", f"--trainer.callbacks+={__name__}.Stopwatch"]
        return _measure(f"glassfit, {label}", data, ["-m", "recipes.sft", "fit", "--run_dir={out}", *flags])

    def theirs(label: str, data: list[Any], batch: int, **own: Any) -> Cost:
        config = json.dumps({"output_dir": "{out}", "bf16": bf16, "per_device_train_batch_size": batch} | own)
        return _measure(f"TRL, {label}", data, [str(SCRIPTS / "benchmarks/trl_sft.py"), model, "{data}", config])

    own, tenth = ours("short rows", short, BATCH), ours("a tenth of them", short[: len(short) // 10], BATCH)
    peers = {name: theirs(f"short rows, {name}", short, BATCH, **settings[name]) for name in arrangements}
    own_long, peer_long = ours("long rows", long, LONG_BATCH), theirs("long rows", long, LONG_BATCH)
    fastest = min(peers, key=lambda name: peers[name].seconds)
    figures = {
        "glassfit_rows_per_second": len(short) / own.seconds,
        "trl_rows_per_second": len(short) / peers[fastest].seconds,
        "memory_ratio": min(each.gigabytes for each in peers.values()) / own.gigabytes,
        "long_ratio": peer_long.seconds / own_long.seconds,
        "long_memory_ratio": peer_long.gigabytes / own_long.gigabytes,
        "time_growth_at_ten_times": own.seconds / tenth.seconds,
        "memory_growth_at_ten_times": own.gigabytes / tenth.gigabytes,
        "ratio": peers[fastest].seconds / own.seconds,
    }
    return {"rows": len(short), "bf16": bf16, "trl_best": fastest} | {name: round(x, 2) for name, x in figures.items()}


def _measure(label: str, rows: list[Any], arguments: list[str]) -> Cost:
    """The training loop's time, and the whole process's peak resident memory."""
    with TemporaryDirectory() as folder, (log := Path(folder, "log")).open("w") as output:
        (data := Path(folder, "rows.json")).write_text(json.dumps(rows))
        command = [each.replace("{data}", str(data)).replace("{out}", f"{folder}/out") for each in arguments]
        variables = {name: value for name, value in os.environ.items() if not name.endswith("CACHE_CAPACITY")}  # ours
        variables |= {"PYTHONPATH": os.pathsep.join(map(str, [SCRIPTS.parent, SCRIPTS]))}
        process = subprocess.Popen([sys.executable, *command], stdout=output, stderr=output, env=variables)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise RuntimeError(f"{label} failed:\n{log.read_text()[-3000:]}")
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        cost = Cost(float(Path(folder, "out", "seconds").read_text()), peak / 1e9)
    print(f"{label}: {cost.seconds:.1f} s, {len(rows) / cost.seconds:.2f} rows/s, {cost.gigabytes:.2f} GB", flush=True)
    return cost
