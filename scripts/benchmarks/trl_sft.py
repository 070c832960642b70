"""Run one epoch of TRL's SFTTrainer, in a program that loads nothing of glassfit, and write down its seconds."""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from trl import SFTConfig, SFTTrainer
from trl_stopwatch import Stopwatch


def train(name: str, path: str, quantised: bool = False, **settings: Any) -> None:
    """Train a rank-16 adapter for the model `name` on the rows in `path`. `settings` go to `SFTConfig`."""
    rows = Dataset.from_list(json.loads(Path(path).read_bytes()))
    dtype = torch.bfloat16 if settings["bf16"] else torch.float32
    defaults = {"use_cpu": True, "gradient_checkpointing": False, "dataloader_pin_memory": False, "save_strategy": "no"}
    config = SFTConfig(num_train_epochs=1, learning_rate=5e-4, report_to="none", **defaults | settings)
    loading: dict[str, Any] = {} if config.use_cpu else {"device_map": 0}
    if quantised:
        nf4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": dtype}
        loading["quantization_config"] = BitsAndBytesConfig(load_in_4bit=True, **nf4)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, **loading)
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    SFTTrainer(model, config, train_dataset=rows, peft_config=lora, callbacks=[Stopwatch()]).train()


if __name__ == "__main__":
    train(sys.argv[1], sys.argv[2], **json.loads(sys.argv[3]))
