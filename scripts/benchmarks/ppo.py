"""Rounds of `python -m recipes.ppo fit` against those of TRL 1.12's PPOTrainer, each in a process of its own."""

import json
import random
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from benchmarks import instructions
from benchmarks.processes import SCRIPTS, measure, timed_fit
from datamodules.downloads import cache_folder

BATCH, MINIBATCHES, PASSES = 8, 4, 2


def ppo(
    path: str | None = None,
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    rounds: int = 3,
    max_new_tokens: int = 32,
    bf16: bool | None = None,
) -> dict[str, Any]:
    """Train a rank-16 adapter on a CPU, with 32 episodes a round and two passes through them in batches of 8.

    The reward is the same model under a random head, since TRL's must share the policy's tokenizer. TRL 1.12 is
    installed into the cache folder at first use.

    Args:
        path: A file of instructions. By default the preferences set under GLASSFIT_TEST_DATA or ../shared/data.
        model: The model.
        rounds: How many.
        max_new_tokens: Where to cut a reply.
        bf16: For both sides. By default if the CPU has it, since both are then faster with it.
    """
    bf16 = torch.cpu._is_avx512_bf16_supported() if bf16 is None else bf16
    rows = [
        {"prompt": each.asked} for each in random.Random(0).sample(instructions(path), rounds * BATCH * MINIBATCHES)
    ]
    peer_folder = _install_peer()
    with TemporaryDirectory() as reward:
        torch.manual_seed(0)
        AutoModelForSequenceClassification.from_pretrained(model, num_labels=1).save_pretrained(reward)
        AutoTokenizer.from_pretrained(model).save_pretrained(reward)
        sizes = {
            "batch_size": BATCH,
            "minibatches": MINIBATCHES,
            "ppo_epochs": PASSES,
            "max_new_tokens": max_new_tokens,
        }
        flags = [f"--model.name={model}", f"--model.reward={reward}", *(f"--data.{k}={n}" for k, n in sizes.items())]
        own = measure("glassfit", rows, timed_fit("ppo", bf16, *flags))
        settings = {"output_dir": "{out}", "bf16": bf16, "response_length": max_new_tokens, "num_ppo_epochs": PASSES}
        settings |= {"per_device_train_batch_size": BATCH, "local_rollout_forward_batch_size": BATCH * MINIBATCHES}
        settings |= dict.fromkeys(("num_mini_batches", "gradient_accumulation_steps"), MINIBATCHES)
        script = [str(SCRIPTS / "benchmarks/trl_ppo.py"), model, reward, "{data}", json.dumps(settings)]
        peer = measure("TRL 1.12", rows, script, peer_folder)
    figures = {
        "glassfit_episodes_per_second": len(rows) / own.seconds,
        "trl_episodes_per_second": len(rows) / peer.seconds,
        "memory_ratio": peer.gigabytes / own.gigabytes,
        "ratio": peer.seconds / own.seconds,
    }
    return {"episodes": len(rows), "bf16": bf16} | {name: round(value, 2) for name, value in figures.items()}


def _install_peer() -> Path:
    if not ((folder := cache_folder() / "trl-1.12") / "trl").is_dir():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
        subprocess.run([*pip, f"--target={folder}", "trl==1.12.*"], check=True)
    return folder
