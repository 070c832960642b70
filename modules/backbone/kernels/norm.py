"""RMS normalisation in one GPU kernel, where transformers' takes eight and keeps a float32 copy of its input."""

import torch
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from modules.backbone.kernels.switch import fast_paths_enabled

_SAME_FORMULA = frozenset({"LlamaRMSNorm", "MistralRMSNorm", "Qwen2RMSNorm", "Qwen3RMSNorm"})
DEVICE_TYPE = "cuda"  # elsewhere PyTorch's is no faster


class FusedRMSNorm(LlamaRMSNorm):
    """Llama's norm, by PyTorch's fused kernel. That multiplies by the gain before it rounds, and not after."""

    def forward(self, states: Tensor) -> Tensor:
        if states.device.type != DEVICE_TYPE or states.dtype != self.weight.dtype:
            return super().forward(states)
        with torch.autocast(DEVICE_TYPE, enabled=False):
            return nn.functional.rms_norm(states, states.shape[-1:], self.weight, self.variance_epsilon)


def use_fused_norms(model: nn.Module) -> None:
    """Change the class of transformers' norms that have Llama's formula, in place, unless fast paths are off."""
    if not fast_paths_enabled():
        return
    for layer in model.modules():
        if type(layer).__name__ in _SAME_FORMULA and type(layer).__module__.startswith("transformers.models."):
            layer.__class__ = FusedRMSNorm
