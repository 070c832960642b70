"""Log-probabilities under a frozen output layer, with their gradient from the same pass over the vocabulary.

log p_t = log sigmoid(m), for the margin m = z_t - logsumexp of the other logits. With z = W h, its gradient in h is W_t
less the other rows' mean under their softmax. So no logit outlives its chunk, and none is computed twice. Leaving the
target out keeps the gradient exact in bf16 as p_t nears 1.
"""

from typing import Any

import torch
from torch import Tensor

from modules.backbone.kernels.wide import typical_logits, wide_product

CPU_LOGITS, GPU_LOGITS = 2**20, 2**28  # on a CPU a chunk stays in the cache; a GPU wants few launches
LEAST_ROWS, MOST_ROWS = 256, 2**14  # the sum of many more might overflow fp16


def frozen_log_probs(states: Tensor, weight: Tensor, tokens: Tensor, temperature: float) -> Tensor:
    """[tokens], in at least single precision, from the [tokens, hidden] states that predict them."""
    return torch.nn.functional.logsigmoid(_Margins.apply(states.to(weight.dtype), weight, tokens, temperature))


class _Margins(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, tokens: Tensor, temperature: float) -> Tensor:
        margins, slopes = _sweep(states, weight, tokens, temperature)
        ctx.save_for_backward(states, weight, tokens, slopes)
        ctx.temperature = temperature
        return margins

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        states, weight, tokens, slopes = ctx.saved_tensors
        if torch.is_grad_enabled():  # a second derivative needs the graph behind them
            _, slopes = _sweep(states, weight, tokens, ctx.temperature)
        return (grad[:, None] * slopes).to(states.dtype), None, None, None


def _sweep(states: Tensor, weight: Tensor, tokens: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """The margins and their gradients. The sums are kept relative to the greatest logit so far."""
    exact = torch.promote_types(states.dtype, torch.float32)
    size = (CPU_LOGITS if states.is_cpu else GPU_LOGITS) // max(1, len(states))
    size, typical = min(max(size, LEAST_ROWS), MOST_ROWS), typical_logits(states, weight)
    own, total = states.new_zeros(2, len(states), 1, dtype=exact)
    top, mean = torch.full_like(total, torch.finfo(exact).min), torch.zeros_like(states, dtype=exact)
    for start in range(0, len(weight), size):
        rows = weight[start : start + size]
        logits = wide_product(states, rows, typical)
        logits = logits if temperature == 1 else logits.div_(temperature)
        column = (tokens[:, None] - start).clamp(0, len(rows) - 1)
        is_target, there = column + start == tokens[:, None], logits.detach().gather(1, column)
        own = there.where(is_target, own)
        logits.scatter_add_(1, column, torch.zeros_like(there).masked_fill_(is_target, -torch.inf))
        before, top = top, logits.detach().amax(1, keepdim=True).maximum(top)
        shares, shrink = logits.sub_(top).exp_(), (before - top).exp()
        total = total * shrink + shares.sum(1, keepdim=True)
        mean = mean * shrink + shares.to(rows.dtype) @ rows
    return (own - top - total.log())[:, 0], (weight[tokens] - mean / total) / temperature
