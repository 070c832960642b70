"""Float32 for the whole modules and biases that a saved adapter trains in a half-precision model.

A step of 1e-3 on a weight near 1 rounds to nothing in bf16. So these weights are kept in float32, and their modules
compute with a rounded copy. PEFT does the like for its own matrices only.
"""

from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from modules.backbone.peft_internals import is_module_copy_name
from modules.ranks import is_sharded


def widen_trained_weights(model: nn.Module) -> None:
    """Hold the trained weights in float32. ZeRO-3's shards are left alone, since it keeps master copies of its own."""
    for weight in model.parameters():
        if weight.requires_grad and not is_sharded(weight):
            weight.data = weight.data.to(torch.promote_types(weight.dtype, torch.float32))


def round_on_use(model: PreTrainedModel) -> None:
    """Make each module with such a weight compute in the model's precision, with or without autocast."""
    for name, module in model.named_modules():
        is_copy = is_module_copy_name(name) and not name.startswith("score.")  # a reward is never rounded
        bias = module._parameters.get("bias")
        trains_bias = bias is not None and bias.requires_grad and not module.weight.requires_grad
        if (is_copy or trains_bias) and model.dtype.itemsize == 2 and not hasattr(module, "_rounding"):
            rounding = vars(module)["_rounding"] = _Rounding(model)
            module.register_forward_pre_hook(rounding.swap_in)
            module.register_forward_hook(rounding.swap_back, always_call=True)


class _Rounding:
    """Replaces a module's own float32 weights with rounded copies for the length of a call."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self.masters: dict[str, Any] = {}

    def swap_in(self, module: Any, *_: Any) -> None:
        dtype = self.model.dtype
        parameters = module._parameters.items()
        self.masters = {
            name: weight for name, weight in parameters if weight is not None and weight.dtype == torch.float32
        }
        module._parameters.update({name: weight.to(dtype) for name, weight in self.masters.items()})

    def swap_back(self, module: Any, *_: Any) -> None:
        module._parameters.update(self.masters)
        self.masters = {}
