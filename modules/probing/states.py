"""Every layer's states for a set of examples, in one forward pass each."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning import LightningModule
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor, nn
from transformers import PreTrainedModel

from datamodules import InputError
from datamodules.batching import Packer
from datamodules.probing import ProbeSet
from modules.isolation import undisturbed
from modules.ranks import failing_together, rank_and_count, sum_over_ranks
from modules.training.tuner import Tuner

Forward = Callable[[Any, Tensor], Any]
Layers = Sequence[int] | Sequence[str]


@torch.no_grad()
def read_states(
    module: nn.Module,
    data: ProbeSet,
    layers: Layers | None = None,
    forward: Forward | None = None,
    batch_size: int = 16,
) -> Tensor:
    """[layers, examples, hidden] in float32, on the module's device. Ranks share the work, and all get the result.

    Args:
        module: A glassfit module, or any other.
        data: The examples, and where in each to read.
        layers: Numbers of blocks, or in another module also names of submodules. By default see `choose_layers`.
        forward: For another module, `forward(module, inputs)` runs a stack of examples of one shape. By default the
            module is called, or the Hugging Face model in it.
        batch_size: Examples at once.
    """
    layers, (rank, ranks) = choose_layers(module, layers), rank_and_count()
    if isinstance(module, Tuner):
        module.configure_model()
        read, batches = partial(_read_tokens, module), list(_in_batches(range(len(data.examples)), batch_size))
    else:
        by_shape = defaultdict(list)  # so that nothing is padded
        for n, example in enumerate(data.examples):
            by_shape[torch.as_tensor(example).shape].append(n)
        read = partial(_read_outputs, module, forward or _call)
        batches = [batch for alike in by_shape.values() for batch in _in_batches(alike, batch_size)]

    states = None
    with undisturbed(module), failing_together():
        for done, turn in enumerate(turns := list(_in_batches(batches, ranks)), 1):
            found = read(data, layers, batch := turn[rank % len(turn)])  # under ZeRO-3 no rank may sit a pass out
            states = found.new_zeros(len(layers), len(data.examples), found.shape[2]) if states is None else states
            if rank < len(turn):
                states[:, batch] = found
            getattr(module, "on_batch", lambda *_: None)(done, len(turns))
    assert states is not None
    return sum_over_ranks(states)


def choose_layers(module: nn.Module, layers: Layers | None = None) -> list[Any]:
    """By default a glassfit module's blocks as far as it trains them, or another's longest list of submodules."""
    if isinstance(module, Tuner):
        depth, default, names = module.source.depth, module.last_adapted_layer + 1, set()
    else:
        depth = default = len(_blocks(module))
        names = {name for name, _ in module.named_modules()}
    chosen = list(range(default) if layers is None else layers)
    if not chosen:
        raise InputError('Name the submodules to probe, as in layers=["encoder.0", "encoder.1"].')
    if unknown := [layer for layer in chosen if layer not in names and layer not in range(depth)]:
        known = f"The blocks are 0 to {depth - 1}" if depth else "Name submodules"
        raise InputError(f"There is no layer {unknown[0]!r} to probe. {known}.")
    return chosen


def _read_tokens(module: Tuner, data: ProbeSet, layers: list[int], batch: Sequence[int]) -> Tensor:
    backbone, packer = module.backbone, Packer.for_model(module.chat.takes_trees)
    rows, slots = packer.pack([np.asarray(data.examples[n]).tolist() for n in batch])
    with backbone.taps.read(layers) as states:
        backbone.states(move_data_to_device(rows, module.device), max(layers))
    places = [_locate(path, data, n) for path, n in zip(slots, batch, strict=True)]
    flat = [states[layer].flatten(0, 1).to(module.device) for layer in layers]
    return torch.stack([torch.stack([layer[own].float().mean(0) for own in places]) for layer in flat])


def _read_outputs(
    module: nn.Module, forward: Forward, data: ProbeSet, layers: list[Any], batch: Sequence[int]
) -> Tensor:
    found: dict[Any, Tensor] = {}

    def keep(layer: Any, submodule: nn.Module, inputs: Any, output: Any) -> None:
        states = (output if isinstance(output, Tensor) else output[0]).to(torch.float32, copy=True)
        if len(states) != len(batch):
            raise InputError(f"The output of layer {layer} is {list(states.shape)}. Probes need the batch first.")
        if states.dim() == 3:  # [examples, tokens, hidden]
            tokens = np.arange(states.shape[1])
            states = torch.stack([own[_locate(tokens, data, n)].mean(0) for own, n in zip(states, batch, strict=True)])
        found[layer] = states.flatten(2).mean(2) if states.dim() > 3 else states  # an image's channels

    weight, inputs = next(module.parameters()), torch.stack([torch.as_tensor(data.examples[n]) for n in batch])
    with ExitStack() as stack:
        for layer in layers:
            submodule = module.get_submodule(layer) if isinstance(layer, str) else _blocks(module)[layer]
            stack.enter_context(submodule.register_forward_hook(partial(keep, layer)))
        forward(module, inputs.to(weight.device, weight.dtype if inputs.is_floating_point() else None))
    if idle := [layer for layer in layers if layer not in found]:
        raise InputError(f"The forward pass does not run layer {idle[0]!r}. Name others, or pass another `forward`.")
    width = max(each.shape[1] for each in found.values())  # units of zero change no fit
    return torch.stack([nn.functional.pad(found[layer], (0, width - found[layer].shape[1])) for layer in layers])


def _locate(tokens: np.ndarray, data: ProbeSet, n: int) -> np.ndarray:
    position = data.position(n)
    chosen = tokens[position] if isinstance(position, slice) else tokens[position:][:1]
    if not len(chosen) or (not isinstance(position, slice) and position < -len(tokens)):
        raise InputError(f"Example {n} to probe has {len(tokens)} tokens, and none at {position}.")
    return chosen


def _call(module: nn.Module, inputs: Tensor) -> Any:
    """The module's own `forward` if that takes a tensor alone, and otherwise the Hugging Face model in it."""
    if type(module).forward not in (nn.Module.forward, LightningModule.forward) and _takes(module.forward, inputs):
        return module(inputs)
    for each in module.modules():
        if isinstance(each, PreTrainedModel):
            return each.base_model(inputs)
    raise InputError("Say how to run the module, as in LayerProbes(forward=lambda module, x: module.net(x)).")


def _takes(function: Callable, *arguments: Any) -> bool:
    try:
        return bool(inspect.signature(function).bind(*arguments))
    except TypeError:
        return False


def _blocks(module: nn.Module) -> Any:
    """The longest list of submodules. There is none where two are as long, as a ResNet's stages are."""
    lists = [each for each in module.modules() if isinstance(each, nn.ModuleList | nn.Sequential)]
    longest = [each for each in lists if len(each) == max(map(len, lists))]
    return longest[0] if len(longest) == 1 else []


def _in_batches(items: Sequence[Any], size: int) -> Iterator[Sequence[Any]]:
    return (list(items[start : start + size]) for start in range(0, len(items), size))
