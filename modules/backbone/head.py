"""Log-probabilities from the output layer, in chunks of slots, so that a large vocabulary costs little memory."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from accelerate.utils import align_module_device
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from datamodules.batching import Targets
from modules.backbone.kernels.forwards import replaced_forwards
from modules.backbone.kernels.margins import GPU_LOGITS, frozen_log_probs
from modules.backbone.kernels.wide import WideHead, is_narrow

LOGITS_AT_ONCE = 2**25  # on a CPU


def log_softmax(logits: Tensor, temperature: float = 1.0) -> Tensor:
    """In at least single precision."""
    exact = torch.promote_types(logits.dtype, torch.float32)
    return (logits if temperature == 1 else logits.to(exact) / temperature).log_softmax(-1, dtype=exact)


def read_out(head: nn.Module, states: Tensor) -> Tensor:
    """[n], from a head with one output, in at least single precision."""
    with exact_scores(head, outputs=1):
        return head(states)[:, 0]


def exact_scores(model: nn.Module, outputs: int) -> AbstractContextManager[None]:
    """Meanwhile the model's linear layers with this many outputs multiply in at least single precision.

    Autocast would round a score to three digits, and so would bf16 weights, such as ZeRO gives a head. The product
    runs inside the layer's own call, where ZeRO-3 has gathered them.
    """

    def product(forward: Any, inputs: Tensor) -> Tensor:
        layer = forward.__self__
        exact = torch.promote_types(layer.weight.dtype, torch.float32)
        with torch.autocast(inputs.device.type, enabled=False):
            scores = inputs.to(exact) @ layer.weight.to(exact).T
        return scores if layer.bias is None else scores + layer.bias

    layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear) and layer.out_features == outputs]
    return replaced_forwards(layers, product)


def unrounded(head: nn.Linear, tokens: Tensor) -> AbstractContextManager[None]:
    """Meanwhile these tokens' logits are in single precision. In bf16 they go in steps of 1/8, and answers tie."""

    def exactly(forward: Callable[[Tensor], Tensor], states: Tensor) -> Tensor:
        logits = forward(states)
        if not is_narrow(states) or isinstance(head, LoraLayer):  # `head.weight` would lack the adapter's part
            return logits
        with align_module_device(head), torch.autocast(logits.device.type, enabled=False):  # it may be offloaded
            logits, own = logits.float(), tokens.to(logits.device)
            bias = 0 if head.bias is None else head.bias[own].float()
            logits[..., own] = states.to(logits) @ head.weight[own].float().T + bias
        return logits

    return replaced_forwards([head], exactly)


def chunked_log_probs(
    head: nn.Linear, hidden: Tensor, targets: Targets, soft_cap: float | None, temperature: float
) -> Tensor:
    """[tokens], from the final states at the targets' slots, [slots, hidden].

    The chunks run inside one call of the head. ZeRO-3 gathers its weights at each call, on all ranks together, and
    ranks differ in their numbers of chunks.
    """

    def of_chunk(forward: Callable[[Tensor], Tensor], states: Tensor, index: Tensor, tokens: Tensor) -> Tensor:
        logits = forward(states)
        return log_softmax(torch.tanh(logits / soft_cap) * soft_cap if soft_cap else logits, temperature)[index, tokens]

    def of_all(forward: Callable[[Tensor], Tensor], states: Tensor) -> Tensor:
        if head.training and states.requires_grad and not soft_cap and _is_frozen_product(head, forward):
            return frozen_log_probs(states[targets.index], head.weight, targets.tokens, temperature)
        size = max(1, (LOGITS_AT_ONCE if states.is_cpu else GPU_LOGITS) // head.out_features)
        if len(states) <= size:
            return of_chunk(forward, states, targets.index, targets.tokens)
        run = (
            partial(checkpoint, of_chunk, use_reentrant=False, determinism_check="none") if head.training else of_chunk
        )
        # Every chunk answers for all targets, and each keeps its own chunk's answer. Dealing them out would need
        # their counts, and so a wait for the GPU.
        answers = [
            run(forward, chunk, (targets.index % size).clamp(max=len(chunk) - 1), targets.tokens)
            for chunk in states.split(size)
        ]
        return torch.stack(answers).gather(0, targets.index[None] // size)[0]

    with replaced_forwards([head], of_all):
        return head(hidden)


def _is_frozen_product(head: nn.Linear, forward: Any) -> bool:
    """Not one with a bias, an adapter or packed weights, nor one that a device map moves."""
    return (
        getattr(forward, "__func__", None) is WideHead.forward and head.bias is None and not head.weight.requires_grad
    )
