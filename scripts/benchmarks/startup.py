"""Time recipes from their start to the end of their first step, on files of up to a million rows."""

import json
import os
import random
import re
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import psutil
from lightning import Callback, Trainer
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from benchmarks.processes import search_path

Recipe = Literal["sft", "dpo", "costom"]
Write = Callable[[int], str]  # returns so many random words, of one token each
FEW_ROWS = 100  # whose cost is that of the libraries and the model
SAMPLE_SECONDS = 0.25


@dataclass(frozen=True)
class Start:
    """The time to the end of the first step, and the peak memory of the process and its workers."""

    seconds: float
    gigabytes: float


class StopAfterFirstStep(Callback):
    """Prints the process's peak resident memory, and ends it. `wait4` would give at least its parent's peak."""

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        print(Path("/proc/self/status").read_text(), flush=True)
        os._exit(0)


def startup(
    recipes: tuple[Recipe, ...] = ("sft", "dpo", "costom"),
    rows: tuple[int, ...] = (10_000, 100_000),
    sft_rows: tuple[int, ...] = (1_000_000,),
    tokenizer: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
) -> dict[str, Any]:
    """Start each recipe twice on a file of random words, on Linux: with an empty token cache, and then with that one.

    The model and the batch are tiny, to hide no peak. The default split is drawn, and all of it is tokenised. The
    validation and the monitors that would come before the first step are off.

    Args:
        recipes: A row of `sft` has 300 tokens, and so has each side of a pair. One of `costom` has a dialogue of 200
            tokens, and three questions of three choices.
        rows: The files' sizes.
        sft_rows: Further sizes, for `sft` alone. A million rows need 7 GB in the temporary folder.
        tokenizer: A hub id or a local folder.
    """
    results: dict[str, Any] = {}
    with TemporaryDirectory() as model:
        words = _save_tiny_model(tokenizer, model)
        for recipe in recipes:
            base, _ = _start_twice(recipe, FEW_ROWS, model, words)
            for count in (*rows, *(sft_rows if recipe == "sft" else ())):
                first, second = _start_twice(recipe, count, model, words)
                results[f"{recipe}/{count}"] = {
                    "first_seconds": round(first.seconds, 1),
                    "second_seconds": round(second.seconds, 1),
                    "first_extra_gigabytes": round(first.gigabytes - base.gigabytes, 2),
                    "second_extra_gigabytes": round(second.gigabytes - base.gigabytes, 2),
                }
    return results


def _save_tiny_model(tokenizer_name: str, folder: str) -> list[str]:
    """Save a random model of two small blocks with the tokenizer, and return the words that are one token."""
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    tokenizer.save_pretrained(folder)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **shape)).save_pretrained(folder)
    pieces = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
    return [piece[1:] for piece in pieces if piece.startswith(" ") and piece[1:].isalpha() and piece.isascii()]


def _start_twice(recipe: Recipe, count: int, model: str, words: Sequence[str]) -> tuple[Start, Start]:
    rng = random.Random(0)

    frequencies = list(accumulate(1 / rank for rank in range(1, len(words) + 1)))  # by Zipf's law, as in real text

    def write(length: int) -> str:
        return " ".join(rng.choices(words, cum_weights=frequencies, k=length))

    with TemporaryDirectory() as folder:
        data = Path(folder, "rows.jsonl")
        with data.open("w") as file:
            file.writelines(json.dumps(_ROW_WRITERS[recipe](write)) + "\n" for _ in range(count))
        flags = [f"--model.name={model}", f"--data.path={data}", *_FLAGS.get(recipe, ())]
        first, second = (_start(recipe, [*flags, f"--run_dir={folder}/{run}"], folder) for run in ("first", "second"))
        megabytes = data.stat().st_size / 1e6
    for name, start in (("first", first), ("second", second)):
        label = f"{recipe}, {count:,} rows in {megabytes:,.0f} MB, {name} start"
        print(f"{label}: {start.seconds:.1f} s, {start.gigabytes:.2f} GB", flush=True)
    return first, second


def _start(recipe: Recipe, flags: list[str], folder: str) -> Start:
    fixed_flags = [
        "--trainer.accelerator=cpu",
        "--data.batch_size=1",
        "--trainer.num_sanity_val_steps=0",
        "--curvature.every_n_steps=0",
        "--probes.every_n_steps=0",
        f"--trainer.callbacks+={__name__}.StopAfterFirstStep",
    ]
    command = [sys.executable, "-m", f"recipes.{recipe}", "fit", *fixed_flags, *flags]
    environment = os.environ | {"PYTHONPATH": search_path(), "GLASSFIT_CACHE": f"{folder}/cache"}
    log = Path(folder, "log")
    peak = 0
    began = time.perf_counter()
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, env=environment)
        while process.poll() is None:
            peak = max(peak, _bytes_with_workers(process.pid))
            time.sleep(SAMPLE_SECONDS)
    own_peak = re.search(r"VmHWM:\s*(\d+) kB", log.read_text())
    if not own_peak:
        raise RuntimeError(f"{recipe} failed:\n{log.read_text()[-3000:]}")
    return Start(time.perf_counter() - began, max(peak, int(own_peak[1]) * 1024) / 1e9)


def _bytes_with_workers(pid: int) -> int:
    """Return the memory of a process and its children, in which a page that they share counts once. 0 without any."""
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        if workers := process.children():
            return sum(member.memory_full_info().pss for member in (process, *workers))
    return 0


def _chat(write: Write) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": write(118)}, {"role": "assistant", "content": write(150)}]}


def _pair(write: Write) -> dict[str, Any]:
    return {"instruction": write(118), "chosen": write(150), "rejected": write(150)}


def _dialogue(write: Write) -> dict[str, Any]:
    questions = []
    for kind in ("belief", "desire", "intention"):
        choices = [write(4) for _ in range(3)]
        questions.append({"question": f"What is Ana's {kind}?", "answer": choices[0], "choices": choices, "kind": kind})
    return {"dialogue": [f"{speaker}: {write(21)}" for speaker in ("Ana", "Bo") * 4], "questions": questions}


_ROW_WRITERS = {"sft": _chat, "dpo": _pair, "costom": _dialogue}
_FLAGS = {"costom": ["--data.source=jsonl"]}
