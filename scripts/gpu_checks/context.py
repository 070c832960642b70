"""What every check uses: a device, a temporary folder, small random models, and the exceptions that end a check."""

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

from benchmarks.processes import search_path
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
class CheckContext:
    """The device under test, and a folder for the checks' models and runs."""

    device: torch.device
    folder: Path

    @cached_property
    def model(self) -> str:
        """The folder of a Llama with random weights.

        On a GPU its attention heads have a real model's size, since that size selects the kernels.
        """
        head_dim = 128 if self.device.type == "cuda" else 16
        sizes = {"hidden_size": 4 * head_dim, "intermediate_size": 4 * head_dim, "num_hidden_layers": DEPTH}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": head_dim}
        config = AutoConfig.for_model("llama", vocab_size=VOCABULARY, **SPECIAL_IDS, **sizes, **heads)
        return save_random_model(self.folder / "model", config)

    def adapted(self, device: torch.device, dtype: torch.dtype) -> Backbone:
        """Load the model with gradient checkpointing and a new adapter, which is the same on any device."""
        base = ModelSource(self.model).load_base(dtype)
        torch.manual_seed(0)
        return Backbone(base, LoRA(DEPTH - 1), gradient_checkpointing=True).to(device)

    def require_gpus(self, count: int) -> None:
        """Skip the check unless the machine has this many GPUs."""
        if torch.cuda.device_count() < count:
            raise Skipped("needs a GPU" if count == 1 else f"needs {count} GPUs")


def require(holds: bool | Tensor, fault: str) -> None:
    """Fail the check with the message `fault`, unless the condition holds."""
    if not holds:
        raise Failed(fault)


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """Return ‖actual - expected‖ / ‖expected‖, for tensors of any dtype and device."""
    actual = actual.float().cpu()
    expected = expected.float().cpu()
    return float((actual - expected).norm() / expected.norm())


def branching_texts(width: int) -> list[list[int]]:
    """Return eight texts with one prefix, which as a tree fill a row of a little over `width` tokens."""
    generator = torch.Generator().manual_seed(0)
    trunk, *branches = torch.randint(4, VOCABULARY, (9, width // 8), generator=generator).tolist()
    return [trunk + branch for branch in branches]


def adapter_gradient(backbone: Backbone, texts: list[list[int]], layout: Layout) -> Tensor:
    """Return the gradient of the texts' loss as one vector. A bf16 model runs under autocast, as in training."""
    device = backbone.model.device
    in_bf16 = backbone.model.dtype == torch.bfloat16
    rows, slots = Packer(layout, sum(map(len, texts))).pack(texts)
    targets = find_targets(texts, [torch.arange(1, len(text)).numpy() for text in texts], slots)
    with torch.autocast(device.type, torch.bfloat16, enabled=in_bf16):
        loss = -backbone.log_probs(*move_data_to_device((rows, targets), device)).mean()
    gradients = torch.autograd.grad(loss, [weight for weight in backbone.parameters() if weight.requires_grad])
    return torch.cat([gradient.flatten() for gradient in gradients])


def run_recipe(recipe: str, *arguments: str) -> subprocess.CompletedProcess[str]:
    """Run a recipe in a process of its own, as a user would. Both of its output streams come back as `stdout`."""
    variables = os.environ | {"PYTHONPATH": search_path()}
    command = [sys.executable, "-m", f"recipes.{recipe}", *arguments]
    return subprocess.run(command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
