"""Using a module in the middle of its training, without a trace."""

import copy
import random
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from datamodules import InputError
from modules.lightning_internals import get_rng_states, set_rng_states


@contextmanager
def undisturbed(module: nn.Module) -> Iterator[None]:
    """Put a module into eval mode inside the context, where it logs nothing and draws from generators seeded with 0.

    Every submodule works on a copy of its attributes, hooks and buffers, and gets the originals back. Weights are not
    copied. No `train()` is called, since some layers change their weights there.
    """
    originals = {submodule: vars(submodule) for submodule in module.modules()}
    if any(isinstance(original, torch.jit.ScriptModule) for original in originals):
        raise InputError("A TorchScript submodule cannot be measured without a trace. Train its plain module.")
    random_states = get_rng_states()  # Lightning's `isolate_rng` would not restore them after an exception
    try:
        for seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
            seed(0)
        for member, attributes in originals.items():
            member.__dict__ = {name: _copy(value) for name, value in attributes.items()} | {"training": False}
            member._buffers = {name: _copy(buffer) for name, buffer in member._buffers.items()}
            if getattr(member, "max_norm", None) and isinstance(member, nn.Embedding | nn.EmbeddingBag):
                member._parameters["weight"] = nn.Parameter(member.weight.detach().clone())  # its forward writes to it
        if callable(getattr(type(module), "log", None)):
            vars(module)["log"] = lambda *args, **kwargs: None
        yield
    finally:
        set_rng_states(random_states)
        for member, attributes in originals.items():
            member.__dict__ = attributes


def _copy(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, torch.Generator):
        return value.clone_state()
    if isinstance(value, random.Random | np.random.Generator | np.random.RandomState):
        return copy.deepcopy(value)
    return value.copy() if type(value) in (list, dict, set, OrderedDict) else value
