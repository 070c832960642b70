"""Log-probabilities from the output layer in chunks of slots, so that a large vocabulary costs little memory."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedConfig

from datamodules.batching import Targets
from modules.backbone.forwards import replaced_forwards
from modules.backbone.head import log_softmax
from modules.backbone.kernels.margins import GPU_LOGITS, frozen_log_probs
from modules.backbone.kernels.switch import fast_paths_enabled
from modules.backbone.kernels.wide import WideHead
from modules.backbone.masks import TREE_ARCHITECTURES

CPU_LOGITS = 2**25  # in a chunk
# These do nothing to their head's output but cap it softly, if at all. Any other computes its own logits, in one piece.
_PLAIN_HEADS = TREE_ARCHITECTURES | {"qwen3_5_text"}

HeadForward = Callable[[Tensor], Tensor]


def can_chunk_logits(config: PreTrainedConfig) -> bool:
    """Return whether `chunked_log_probs` may be used in place of the model's own logits."""
    return config.model_type in _PLAIN_HEADS and fast_paths_enabled()


def chunked_log_probs(
    head: nn.Linear, final_states: Tensor, targets: Targets, soft_cap: float | None, temperature: float
) -> Tensor:
    """Return the targets' log-probabilities, [tokens], from the final states at their slots, [slots, hidden].

    The chunks run inside one call of the head. ZeRO-3 gathers its weights at each call, on all ranks together, and
    ranks differ in their numbers of chunks.
    """

    def chunk_log_probs(forward: HeadForward, states: Tensor, index: Tensor, tokens: Tensor) -> Tensor:
        logits = forward(states)
        if soft_cap:
            logits = torch.tanh(logits / soft_cap) * soft_cap
        return log_softmax(logits, temperature)[index, tokens]

    def all_log_probs(forward: HeadForward, states: Tensor) -> Tensor:
        if head.training and states.requires_grad and not soft_cap and _is_frozen_product(head, forward):
            return frozen_log_probs(states[targets.index], head.weight, targets.tokens, temperature)
        chunk_size = max(1, (CPU_LOGITS if states.is_cpu else GPU_LOGITS) // head.out_features)
        if len(states) <= chunk_size:
            return chunk_log_probs(forward, states, targets.index, targets.tokens)
        run_chunk: Callable[..., Tensor] = chunk_log_probs
        if head.training:
            run_chunk = partial(checkpoint, chunk_log_probs, use_reentrant=False, determinism_check="none")
        # Every chunk gives a value for all targets, and each target keeps that of the chunk with its slot. Dealing the
        # targets out to the chunks would need their counts, and so a wait for the GPU.
        by_chunk = []
        for chunk in states.split(chunk_size):
            index_in_chunk = (targets.index % chunk_size).clamp(max=len(chunk) - 1)
            by_chunk.append(run_chunk(forward, chunk, index_in_chunk, targets.tokens))
        return torch.stack(by_chunk).gather(0, targets.index[None] // chunk_size)[0]

    with replaced_forwards([head], all_log_probs):
        return head(final_states)


def _is_frozen_product(head: nn.Linear, forward: Any) -> bool:
    """Return whether the head only multiplies by a frozen matrix: no bias, adapter, packed weight or device map."""
    is_wide_head = getattr(forward, "__func__", None) is WideHead.forward
    return is_wide_head and head.bias is None and not head.weight.requires_grad
