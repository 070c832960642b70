"""Using a module in the middle of its training, without a trace."""

import copy
import random
from collections import OrderedDict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from datamodules import InputError
from modules.lightning_internals import get_rng_states, set_rng_states
from modules.ranks import gather_weight, is_sharded

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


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


@contextmanager
def stand_ins(module: nn.Module, measured: Collection[str], *, widen: bool) -> Iterator[list[Tensor]]:
    """Act as `undisturbed`, with a new leaf in place of each weight.

    Yield those that are `measured`, which alone take gradients.

    DDP and ZeRO hang their hooks on the real weights, and so see nothing. A stand-in shares its weight's memory, unless
    ZeRO-3 has sharded that or `widen` makes it float32: rebind its `data`, and never write to it. All ranks must enter.
    """
    named = dict(module.named_parameters())
    owned = {submodule: dict(submodule._parameters.items()) for submodule in module.modules()}
    rewritten = {
        weights["weight"]
        for owner, weights in owned.items()
        if getattr(owner, "max_norm", None) and "weight" in weights
    }
    replacements = {
        weight: _stand_in(weight, name in measured, widen, weight in rewritten) for name, weight in named.items()
    }
    leaves = [replacements[weight] for name, weight in named.items() if name in measured]
    with undisturbed(module):
        for member, parameters in owned.items():
            member._parameters = {
                name: None if weight is None else replacements[weight] for name, weight in parameters.items()
            }
            for kind in _HOOKS:
                hooks = vars(member)[kind].items()
                vars(member)[kind] = OrderedDict(pair for pair in hooks if not _from_deepspeed(pair[1]))
            if widen:
                member._buffers = {name: None if old is None else widened(old) for name, old in member._buffers.items()}
                if hasattr(member, "quant_state"):  # a 4-bit layer of bitsandbytes
                    vars(member).update(compute_dtype=torch.float32, compute_type_is_set=True)
        yield leaves


def widened(tensor: Tensor) -> Tensor:
    """Return a half-precision tensor in float32, and any other as it is."""
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor


def _stand_in(weight: nn.Parameter, measured: bool, widen: bool, copied: bool) -> Any:
    if is_sharded(weight):
        data = gather_weight(weight)
    elif weight.is_floating_point():
        data = weight.data.clone() if copied else weight.data
    else:
        return weight  # quantised
    return nn.Parameter(widened(data) if widen else data, requires_grad=measured)


def _from_deepspeed(hook: Any) -> bool:
    return (getattr(hook, "__module__", None) or "").startswith("deepspeed.")


def _copy(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, torch.Generator):
        return value.clone_state()
    if isinstance(value, random.Random | np.random.Generator | np.random.RandomState):
        return copy.deepcopy(value)
    return value.copy() if type(value) in (list, dict, set, OrderedDict) else value
