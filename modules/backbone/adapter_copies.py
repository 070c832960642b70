"""Further adapters on the same base weights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor

from modules.backbone.end_tokens import reading_sharded_rows


def add_frozen_copy(network: PeftModel, original: str, copy: str, values: Mapping[str, Tensor]) -> None:
    """Copy all that an adapter trains: its matrices, whole modules and token rows.

    Args:
        network: The model and its adapters.
        original: The adapter's name.
        copy: The copy's name.
        values: Tensors for the copy to hold in place of the original's, by the original's parameter names.
    """
    trains = {weight: weight.requires_grad for weight in network.parameters()}
    config: Any = deepcopy(network.peft_config[original])
    if hasattr(config, "init_lora_weights"):
        config.init_lora_weights = True  # PiSSA's would subtract from the base weights a second time
    with torch.random.fork_rng(devices=[]), reading_sharded_rows():
        network.add_adapter(copy, config)
    weights = dict(network.named_parameters(remove_duplicate=False))
    for name, weight in weights.items():
        weight.requires_grad_(trains.get(weight, False))
        if weight not in trains:
            original_name = ".".join(original if part == copy else part for part in name.split("."))
            weight.data = values.get(original_name, weights[original_name]).data.clone()


@contextmanager
def allowing_other_experts(network: PeftModel, first: str) -> Iterator[None]:
    """While a second adapter is added, which may reach the experts of other blocks than the first.

    PEFT refuses that, in case the two target different weights of one block. Ours target all of them.
    """
    config: Any = network.peft_config[first]
    targets, config.target_parameters = config.target_parameters, None
    try:
        yield
    finally:
        config.target_parameters = targets
