"""Run one epoch of one of TRL's trainers, in a program that loads nothing of glassfit, and write down its seconds."""

import json
import sys
from pathlib import Path
from typing import Any

import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from trl_stopwatch import Stopwatch


def characters(completions: list[str], **columns: Any) -> list[float]:
    """A reward that costs nothing, and seldom ties."""
    return [float(len(text)) for text in completions]


def train(algorithm: str, name: str, path: str, quantised: bool = False, **settings: Any) -> None:
    """Train a rank-16 adapter for the model `name` on the rows in `path`. `settings` go to its configuration."""
    rows = Dataset.from_list(json.loads(Path(path).read_bytes()))
    dtype = torch.bfloat16 if settings["bf16"] else torch.float32
    defaults = {"use_cpu": True, "gradient_checkpointing": False, "dataloader_pin_memory": False, "save_strategy": "no"}
    config_type = getattr(trl, f"{algorithm.upper()}Config")
    config = config_type(num_train_epochs=1, learning_rate=5e-4, report_to="none", **defaults | settings)
    loading: dict[str, Any] = {} if config.use_cpu else {"device_map": 0}
    if quantised:
        nf4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": dtype}
        loading["quantization_config"] = BitsAndBytesConfig(load_in_4bit=True, **nf4)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, **loading)
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    rewards = {"reward_funcs": characters} if algorithm == "grpo" else {}
    trainer_type = getattr(trl, f"{algorithm.upper()}Trainer")
    trainer_type(model, args=config, train_dataset=rows, peft_config=lora, callbacks=[Stopwatch()], **rewards).train()


if __name__ == "__main__":
    train(*sys.argv[1:4], **json.loads(sys.argv[4]))
