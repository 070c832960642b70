"""Time rounds of `python -m recipes.ppo fit` against those of TRL 1.12's PPOTrainer, each in a process of its own."""

import json
import random
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.inputs import read_instructions
from benchmarks.processes import SCRIPTS, measure, timed_fit
from datamodules.downloads import cache_folder

BATCH_SIZE = 8
MINIBATCHES = 4
PPO_EPOCHS = 2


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
        path: A file of instructions. By default the preferences set under GLASSFIT_TEST_DATA.
        model: A hub id or a local folder.
        rounds: How many rounds of sampling and training to run.
        max_new_tokens: Where to cut a reply.
        bf16: Whether both sides train in bf16. By default they do if the CPU has it, since both are then faster.
    """
    bf16 = torch.cpu._is_avx512_bf16_supported() if bf16 is None else bf16
    examples = random.Random(0).sample(read_instructions(path), rounds * BATCH_SIZE * MINIBATCHES)
    rows = [{"prompt": example.asked} for example in examples]
    trl_folder = _install_trl()
    with TemporaryDirectory() as reward:
        torch.manual_seed(0)
        AutoModelForSequenceClassification.from_pretrained(model, num_labels=1).save_pretrained(reward)
        AutoTokenizer.from_pretrained(model).save_pretrained(reward)
        glassfit = measure("glassfit", rows, _glassfit_arguments(model, reward, max_new_tokens, bf16))
        trl = measure("TRL 1.12", rows, _trl_arguments(model, reward, max_new_tokens, bf16), trl_folder)
    metrics = {
        "glassfit_episodes_per_second": len(rows) / glassfit.seconds,
        "trl_episodes_per_second": len(rows) / trl.seconds,
        "memory_ratio": trl.gigabytes / glassfit.gigabytes,
        "ratio": trl.seconds / glassfit.seconds,
    }
    return {"episodes": len(rows), "bf16": bf16} | {name: round(metric, 2) for name, metric in metrics.items()}


def _glassfit_arguments(model: str, reward: str, max_new_tokens: int, bf16: bool) -> list[str]:
    flags = [
        f"--model.name={model}",
        f"--model.reward={reward}",
        f"--data.batch_size={BATCH_SIZE}",
        f"--data.minibatches={MINIBATCHES}",
        f"--data.ppo_epochs={PPO_EPOCHS}",
        f"--data.max_new_tokens={max_new_tokens}",
    ]
    return timed_fit("ppo", bf16, *flags)


def _trl_arguments(model: str, reward: str, max_new_tokens: int, bf16: bool) -> list[str]:
    settings = {
        "output_dir": "{out}",
        "bf16": bf16,
        "response_length": max_new_tokens,
        "num_ppo_epochs": PPO_EPOCHS,
        "per_device_train_batch_size": BATCH_SIZE,
        "local_rollout_forward_batch_size": BATCH_SIZE * MINIBATCHES,
        "num_mini_batches": MINIBATCHES,
        "gradient_accumulation_steps": MINIBATCHES,
    }
    return [str(SCRIPTS / "benchmarks/trl_ppo.py"), model, reward, "{data}", json.dumps(settings)]


def _install_trl() -> Path:
    """Return a folder that holds TRL 1.12, the last version with PPO, after installing it there if need be."""
    folder = cache_folder() / "trl-1.12"
    if not (folder / "trl").is_dir():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
        subprocess.run([*pip, f"--target={folder}", "trl==1.12.*"], check=True)
    return folder
