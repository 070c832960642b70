"""Run one epoch of TRL's SFTTrainer, in a program that loads nothing of glassfit, and write down its seconds."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, TrainerCallback
from trl import SFTConfig, SFTTrainer


class Stopwatch(TrainerCallback):
    """Writes the training loop's time to the file `seconds` in the output folder."""

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.began = time.perf_counter()

    def on_train_end(self, config: Any, *args: Any, **kwargs: Any) -> None:
        Path(config.output_dir, "seconds").write_text(str(time.perf_counter() - self.began))


def train(name: str, path: str, settings: dict[str, Any]) -> None:
    """Train a rank-16 adapter for the model `name` on the rows in `path`. `settings` go to `SFTConfig`."""
    rows = Dataset.from_list(json.loads(Path(path).read_bytes()))
    dtype = torch.bfloat16 if settings["bf16"] else torch.float32
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    fixed = {"use_cpu": True, "gradient_checkpointing": False, "dataloader_pin_memory": False, "save_strategy": "no"}
    config = SFTConfig(num_train_epochs=1, learning_rate=5e-4, report_to="none", **fixed, **settings)
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    SFTTrainer(model, config, train_dataset=rows, peft_config=lora, callbacks=[Stopwatch()]).train()


if __name__ == "__main__":
    train(sys.argv[1], sys.argv[2], json.loads(sys.argv[3]))
