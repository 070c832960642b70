"""Reading the outputs of any module's submodules with forward hooks, for models that cannot take packed rows."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning import LightningModule
from peft import PeftModel
from torch import Tensor, nn
from transformers import PreTrainedModel

from datamodules import InputError
from datamodules.probing import ProbeSet
from modules.backbone.blocks import find_language_model, find_layer_list

Forward = Callable[[Any, Tensor], Any]


def read_hooked_outputs(
    module: nn.Module, forward: Forward, data: ProbeSet, layers: list[Any], batch: Sequence[int]
) -> Tensor:
    """Run examples of one shape through the module, and return the layers' outputs, [layers, batch, hidden].

    Outputs are averaged over the tokens at each example's position, or over an image's pixels. Narrower layers are
    padded with zeros, which change no fit.
    """
    outputs: dict[Any, Tensor] = {}

    def record(layer: Any, submodule: nn.Module, inputs: Any, output: Any) -> None:
        states = (output if isinstance(output, Tensor) else output[0]).to(torch.float32, copy=True)
        if len(states) != len(batch):
            raise InputError(f"The output of layer {layer} is {list(states.shape)}. Probes need the batch first.")
        if states.dim() == 3:  # [examples, tokens, hidden]
            tokens = np.arange(states.shape[1])
            rows = zip(states, batch, strict=True)
            states = torch.stack([row[data.select_tokens(index, tokens)].mean(0) for row, index in rows])
        elif states.dim() > 3:  # [examples, channels, ...]
            states = states.flatten(2).mean(2)
        outputs[layer] = states

    weight = next(module.parameters())
    inputs = torch.stack([torch.as_tensor(data.examples[index]) for index in batch])
    with ExitStack() as stack:
        for layer in layers:
            submodule = module.get_submodule(layer) if isinstance(layer, str) else find_layer_list(module)[layer]
            stack.enter_context(submodule.register_forward_hook(partial(record, layer)))
        forward(module, inputs.to(weight.device, weight.dtype if inputs.is_floating_point() else None))
    if idle := [layer for layer in layers if layer not in outputs]:
        raise InputError(f"The forward pass does not run layer {idle[0]!r}. Name others, or pass another `forward`.")
    width = max(states.shape[1] for states in outputs.values())
    return torch.stack([nn.functional.pad(outputs[layer], (0, width - outputs[layer].shape[1])) for layer in layers])


def call_module(module: nn.Module, inputs: Tensor) -> Any:
    """Run the module's own `forward` if that takes a tensor alone, and otherwise the Hugging Face model in it."""
    if has_plain_forward(module, inputs) or _is_model_itself(module):
        return module(inputs)
    model = find_language_model(module)
    if model is None:
        raise InputError("Say how to run the module, as in LayerProbes(forward=lambda module, x: module.net(x)).")
    return model.base_model(inputs)


def has_plain_forward(module: nn.Module, inputs: Tensor) -> bool:
    """Return whether the user has written a `forward` that takes one tensor, and that may do more than a model's."""
    if _is_model_itself(module) or type(module).forward in (nn.Module.forward, LightningModule.forward):
        return False
    try:
        inspect.signature(module.forward).bind(inputs)
    except TypeError:
        return False
    return True


def _is_model_itself(module: nn.Module) -> bool:
    return isinstance(module, PreTrainedModel | PeftModel)
