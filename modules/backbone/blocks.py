"""The one rule that finds a language model's blocks, whatever holds the model."""

from contextlib import suppress
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from datamodules import InputError


def find_language_model(module: nn.Module) -> PreTrainedModel | None:
    """Return the first Hugging Face model in `module`, or None if it holds none.

    That is `module` itself for a plain model, and the wrapped one for a PEFT model, a `Backbone` or a LightningModule.
    """
    for submodule in module.modules():
        if isinstance(submodule, PreTrainedModel):
            return submodule
    return None


def find_blocks(module: nn.Module) -> nn.ModuleList:
    """Return the blocks of the Hugging Face model in `module`, by the rule of `locate_blocks`."""
    owner, attribute = locate_blocks(module)
    return getattr(owner, attribute)


def find_layer_list(module: nn.Module) -> Any:
    """Return a language model's blocks, or else the module's longest list of submodules.

    The result is empty where two lists are equally long, as a ResNet's stages are.
    """
    with suppress(InputError):
        return find_blocks(module)
    lists = [submodule for submodule in module.modules() if isinstance(submodule, nn.ModuleList | nn.Sequential)]
    longest = [layers for layers in lists if len(layers) == max(map(len, lists))]
    return longest[0] if len(longest) == 1 else []


def locate_blocks(module: nn.Module) -> tuple[nn.Module, str]:
    """Return the submodule that holds the blocks, and the name of its attribute for them.

    The blocks are the first `ModuleList` that is as long as the configuration's `num_hidden_layers`. The text decoder
    is searched first, since a vision tower may be just as deep.
    """
    model = find_language_model(module)
    depth = getattr(model.config.get_text_config(), "num_hidden_layers", None) if model is not None else None
    if model is None or depth is None:
        raise InputError(f"Cannot find the blocks of {type(module).__name__}: it holds no Hugging Face language model.")
    for owner in (*model.get_decoder().modules(), *model.modules()):
        for attribute, child in owner.named_children():
            if isinstance(child, nn.ModuleList) and len(child) == depth:
                return owner, attribute
    raise InputError(f"Cannot find a list of {depth} blocks in {type(model).__name__}.")
