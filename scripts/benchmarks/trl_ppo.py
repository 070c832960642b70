"""Run TRL 1.12's PPOTrainer, in a program that loads nothing of glassfit, and write down its seconds."""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer
from trl.experimental.ppo import PPOConfig, PPOTrainer
from trl_stopwatch import Stopwatch


class Critic(torch.nn.Module):
    """The cheapest value model, which TRL needs apart from the policy: a new head on the reward's frozen trunk."""

    base_model_prefix = "model"

    def __init__(self, reward: Any) -> None:
        super().__init__()
        self.model = reward.base_model
        self.score = torch.nn.Linear(reward.score.in_features, 1, bias=False, dtype=reward.dtype)


def train(name: str, reward_name: str, path: str, settings: dict[str, Any]) -> None:
    """Train a rank-16 adapter for the model `name` on the prompts in `path`. `settings` go to `PPOConfig`."""
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.unk_token or tokenizer.pad_token  # TRL takes a reply to end where padding begins
    rows = [row["prompt"] for row in json.loads(Path(path).read_bytes())]
    input_ids = tokenizer.apply_chat_template(rows, add_generation_prompt=True).input_ids
    prompts = Dataset.from_dict({"input_ids": input_ids})
    dtype = torch.bfloat16 if settings["bf16"] else torch.float32
    policy = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    reward = AutoModelForSequenceClassification.from_pretrained(reward_name, dtype=dtype).requires_grad_(False)
    fixed = {"use_cpu": True, "gradient_checkpointing": False, "save_strategy": "no", "num_sample_generations": 0}
    fixed |= {"learning_rate": 3e-4, "temperature": 1.0, "stop_token": "eos", "missing_eos_penalty": 1.0}
    config = PPOConfig(total_episodes=len(rows), report_to="none", **fixed, **settings)
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    options = {"eval_dataset": prompts, "peft_config": lora, "callbacks": [Stopwatch()]}
    PPOTrainer(config, tokenizer, policy, None, reward, prompts, Critic(reward), **options).train()


if __name__ == "__main__":
    train(*sys.argv[1:4], json.loads(sys.argv[4]))
