"""Logits and scores in at least float32, from a model that computes in half precision."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn

from modules.backbone.forwards import replaced_forwards
from modules.backbone.kernels.switch import fast_paths_enabled
from modules.backbone.kernels.wide import multiplies_in_half, use_wide_head
from modules.backbone.peft_internals import (
    TrainableTokensLayer,
    active_token_rows,
    base_layer,
    is_lora_layer,
    is_lora_name,
)


def log_softmax(logits: Tensor, temperature: float = 1.0) -> Tensor:
    """Return the log-softmax of `logits / temperature` over the last dimension, in at least float32."""
    dtype = torch.promote_types(logits.dtype, torch.float32)
    if temperature != 1:
        logits = logits.to(dtype) / temperature
    return logits.log_softmax(-1, dtype=dtype)


def widen_head(head: nn.Module) -> None:
    """Make an output layer return float32 logits from here on, also where an adapter wraps it.

    The fast way is `WideHead`. With fast paths off the layer keeps its class, and a hook computes the logits again.
    """
    fast = fast_paths_enabled()
    for name, layer in head.named_modules(prefix="head"):
        is_base_linear = type(layer) is nn.Linear and not is_lora_name(name)
        if is_base_linear and fast:
            use_wide_head(layer)
        elif is_base_linear or type(layer) is TrainableTokensLayer:
            # It goes first, since later hooks release ZeRO-3's weights or put master weights back.
            layer.register_forward_hook(_recompute_in_float32, prepend=True)


def _recompute_in_float32(layer: Any, inputs: tuple[Tensor, ...], logits: Tensor) -> Tensor:
    """A forward hook that replaces half-precision logits with the same product in float32."""
    if logits.dtype.itemsize > 2:
        return logits
    trains_tokens = isinstance(layer, TrainableTokensLayer)
    linear = base_layer(layer) if trains_tokens else layer
    with align_module_device(linear), torch.autocast(logits.device.type, enabled=False):  # it may be offloaded
        weight = linear.weight.float()
        for token_ids, rows in active_token_rows(layer) if trains_tokens else []:
            weight = weight.index_copy(0, torch.tensor(token_ids, device=weight.device), rows.to(weight))
        bias = None if linear.bias is None else linear.bias.float()
        return nn.functional.linear(inputs[0].to(weight), weight, bias)


def exact_token_logits(head: nn.Linear, tokens: Tensor) -> AbstractContextManager[None]:
    """Compute these tokens' logits wholly in float32 inside the context.

    In bf16 logits go in steps of 1/8, and so the answers to a question would tie.
    """
    if not fast_paths_enabled():
        return nullcontext()  # `widen_head` has made all logits exact

    def forward_exactly(forward: Callable[[Tensor], Tensor], states: Tensor) -> Tensor:
        logits = forward(states)
        if not multiplies_in_half(states) or is_lora_layer(head):  # `head.weight` would lack the adapter's part
            return logits
        with align_module_device(head), torch.autocast(logits.device.type, enabled=False):  # it may be offloaded
            logits = logits.float()
            token_ids = tokens.to(logits.device)
            bias = 0 if head.bias is None else head.bias[token_ids].float()
            logits[..., token_ids] = states.to(logits) @ head.weight[token_ids].float().T + bias
        return logits

    return replaced_forwards([head], forward_exactly)


def read_out(head: nn.Module, states: Tensor) -> Tensor:
    """Return the scores, [n], that a head with one output gives `states`, [n, hidden], in at least float32."""
    with exact_scores(head, outputs=1):
        return head(states)[:, 0]


def exact_scores(model: nn.Module, outputs: int) -> AbstractContextManager[None]:
    """Make the model's linear layers with this many outputs multiply in at least float32, inside the context.

    Autocast would round a score to three digits, and so would bf16 weights, such as ZeRO gives a head. The product
    runs inside the layer's own call, where ZeRO-3 has gathered them.
    """

    def forward_exactly(forward: Any, inputs: Tensor) -> Tensor:
        layer = forward.__self__
        dtype = torch.promote_types(layer.weight.dtype, torch.float32)
        with torch.autocast(inputs.device.type, enabled=False):
            scores = inputs.to(dtype) @ layer.weight.to(dtype).T
        return scores if layer.bias is None else scores + layer.bias

    layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear) and layer.out_features == outputs]
    return replaced_forwards(layers, forward_exactly)
