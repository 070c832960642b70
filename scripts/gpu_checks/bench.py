"""What the checks share: a device, a folder, small random models, and two ways not to pass."""

import os
import subprocess
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor
from transformers import AutoConfig

from benchmarks.processes import SCRIPTS
from datamodules.batching import Layout, Packer, find_targets
from modules.backbone import Backbone, LoRA, ModelSource
from random_models import SPECIAL_IDS, VOCABULARY, save_random_model

HOST = torch.device("cpu")
DEPTH = 2


class Failed(Exception):
    """A check has found a fault."""


class Skipped(Exception):
    """This machine cannot settle a check."""


@dataclass
class Bench:
    device: torch.device
    folder: Path

    @cached_property
    def model(self) -> str:
        """A Llama with random weights. On a GPU its heads have a real model's size, since that selects the kernels."""
        head_dim = 128 if self.device.type == "cuda" else 16
        sizes = {"hidden_size": 4 * head_dim, "intermediate_size": 4 * head_dim, "num_hidden_layers": DEPTH}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": head_dim}
        config = AutoConfig.for_model("llama", vocab_size=VOCABULARY, **SPECIAL_IDS, **sizes, **heads)
        return save_random_model(self.folder / "model", config)

    def adapted(self, device: torch.device, dtype: torch.dtype) -> Backbone:
        """The model with a new adapter, the same one on any device, under gradient checkpointing."""
        base = ModelSource(self.model).load_base(dtype)
        torch.manual_seed(0)
        return Backbone(base, LoRA(DEPTH - 1), gradient_checkpointing=True).to(device)

    def require_gpus(self, count: int) -> None:
        if torch.cuda.device_count() < count:
            raise Skipped("needs a GPU" if count == 1 else f"needs {count} GPUs")


def require(holds: bool | Tensor, fault: str) -> None:
    if not holds:
        raise Failed(fault)


def relative_error(found: Tensor, expected: Tensor) -> float:
    found, expected = found.float().cpu(), expected.float().cpu()
    return float((found - expected).norm() / expected.norm())


def branching_texts(width: int) -> list[list[int]]:
    """Eight branches on one trunk, which as a tree fill a row of a little over `width` tokens."""
    generator = torch.Generator().manual_seed(0)
    trunk, *branches = torch.randint(4, VOCABULARY, (9, width // 8), generator=generator).tolist()
    return [trunk + branch for branch in branches]


def adapter_gradient(backbone: Backbone, texts: list[list[int]], layout: Layout) -> Tensor:
    """Of the texts' loss, as one flat vector. A bf16 model runs under autocast, as it does in training."""
    device, in_bf16 = backbone.model.device, backbone.model.dtype == torch.bfloat16
    rows, slots = Packer(layout, sum(map(len, texts))).pack(texts)
    targets = find_targets(texts, [torch.arange(1, len(text)).numpy() for text in texts], slots)
    with torch.autocast(device.type, torch.bfloat16, enabled=in_bf16):
        loss = -backbone.log_probs(*move_data_to_device((rows, targets), device)).mean()
    gradients = torch.autograd.grad(loss, [weight for weight in backbone.parameters() if weight.requires_grad])
    return torch.cat([gradient.flatten() for gradient in gradients])


def run_recipe(recipe: str, *arguments: str) -> subprocess.CompletedProcess[str]:
    """In a process of its own, as a user's command runs. Its two streams come back as `stdout`."""
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [SCRIPTS.parent, SCRIPTS]))}
    command = [sys.executable, "-m", f"recipes.{recipe}", *arguments]
    return subprocess.run(command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
