"""Log-probabilities under a frozen output layer, with their gradient from the same pass over the vocabulary.

log p_t = log sigmoid(m), for the margin m = z_t - logsumexp of the other logits. With z = W h, its gradient in h is W_t
less the other rows' mean under their softmax. So no logit outlives its chunk, and none is computed twice. Leaving the
target out keeps the gradient exact in bf16 as p_t nears 1.
"""

from typing import Any

import torch
from torch import Tensor

from modules.backbone.kernels.products import linear
from modules.backbone.kernels.wide import typical_logits, wide_product

CPU_LOGITS = 2**20  # in a chunk, so that it stays in the cache
GPU_LOGITS = 2**28  # in a chunk, for few kernel launches
MIN_ROWS = 256  # of the vocabulary in a chunk
MAX_ROWS = 2**14  # the sum of many more might overflow fp16


def frozen_log_probs(states: Tensor, weight: Tensor, tokens: Tensor, temperature: float) -> Tensor:
    """Return the tokens' log-probabilities in at least float32, from the [tokens, hidden] states that predict them."""
    return torch.nn.functional.logsigmoid(_Margins.apply(states.to(weight.dtype), weight, tokens, temperature))


class _Margins(torch.autograd.Function):
    """Computes the margins, and saves their gradients in place of the logits."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, tokens: Tensor, temperature: float) -> Tensor:
        margins, gradients = _margins_and_gradients(states, weight, tokens, temperature)
        ctx.save_for_backward(states, weight, tokens, gradients)
        ctx.temperature = temperature
        return margins

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        states, weight, tokens, gradients = ctx.saved_tensors
        if torch.is_grad_enabled():  # a second derivative needs the graph behind them
            _, gradients = _margins_and_gradients(states, weight, tokens, ctx.temperature)
        return (grad_output[:, None] * gradients).to(states.dtype), None, None, None


def _margins_and_gradients(states: Tensor, weight: Tensor, tokens: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Return the margins, [tokens], and their gradients in the states, [tokens, hidden].

    This is an online softmax over chunks of the vocabulary: its sums are kept relative to the greatest logit so far.
    """
    sum_dtype = torch.promote_types(states.dtype, torch.float32)
    chunk_size = (CPU_LOGITS if states.is_cpu else GPU_LOGITS) // max(1, len(states))
    chunk_size = min(max(chunk_size, MIN_ROWS), MAX_ROWS)
    typical = typical_logits(states, weight)
    target_logit = states.new_zeros(len(states), 1, dtype=sum_dtype)
    max_logit = torch.full_like(target_logit, torch.finfo(sum_dtype).min)
    exp_sum = torch.zeros_like(target_logit)
    weighted_row_sum = torch.zeros_like(states, dtype=sum_dtype)
    for start in range(0, len(weight), chunk_size):
        rows = weight[start : start + chunk_size]
        logits = wide_product(states, rows, typical)
        if temperature != 1:
            logits.div_(temperature)

        # Take the logits of the targets that lie in this chunk, and leave them out of the sums.
        column = (tokens[:, None] - start).clamp(0, len(rows) - 1)
        is_target = column + start == tokens[:, None]
        column_logit = logits.detach().gather(1, column)
        target_logit = column_logit.where(is_target, target_logit)
        logits.scatter_add_(1, column, torch.zeros_like(column_logit).masked_fill_(is_target, -torch.inf))

        previous_max = max_logit
        max_logit = logits.detach().amax(1, keepdim=True).maximum(previous_max)
        exponentials = logits.sub_(max_logit).exp_()
        rescale = (previous_max - max_logit).exp()
        exp_sum = exp_sum * rescale + exponentials.sum(1, keepdim=True)
        weighted_row_sum = weighted_row_sum * rescale + linear(exponentials.to(rows.dtype), rows.T)
    margins = (target_logit - max_logit - exp_sum.log())[:, 0]
    gradients = (weight[tokens] - weighted_row_sum / exp_sum) / temperature
    return margins, gradients
