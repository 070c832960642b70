"""A frozen copy of an adapter, on the same base weights."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor

from modules.backbone.peft_internals import reading_sharded_rows


def add_frozen_copy(network: PeftModel, original: str, copy: str, overrides: Mapping[str, Tensor]) -> None:
    """Add a frozen copy of all that an adapter trains: its matrices, whole modules and token rows.

    Args:
        network: The model and its adapters.
        original: The adapter's name.
        copy: The copy's name.
        overrides: Tensors for the copy to hold in place of the original's, by the original's parameter names.
    """
    required_grad_before = {weight: weight.requires_grad for weight in network.parameters()}
    config: Any = deepcopy(network.peft_config[original])
    if hasattr(config, "init_lora_weights"):
        config.init_lora_weights = True  # PiSSA's would subtract from the base weights a second time
    with torch.random.fork_rng(devices=[]), reading_sharded_rows():
        network.add_adapter(copy, config)
    weights = dict(network.named_parameters(remove_duplicate=False))
    for name, weight in weights.items():
        if weight in required_grad_before:
            weight.requires_grad_(required_grad_before[weight])
        else:
            original_name = ".".join(original if part == copy else part for part in name.split("."))
            weight.requires_grad_(False)
            weight.data = overrides.get(original_name, weights[original_name]).data.clone()
