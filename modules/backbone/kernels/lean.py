"""Cheaper passes through PEFT's LoRA and trainable-token layers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from modules.backbone.kernels.products import linear
from modules.backbone.kernels.switch import fast_paths_enabled
from modules.backbone.peft_internals import (
    LoraLinear,
    LoraParts,
    TrainableTokensLayer,
    active_lora_parts,
    active_token_rows,
    base_layer,
    embedding_scale,
    has_lora_bias,
)


def use_lean_layers(layers: Sequence[nn.Module]) -> None:
    """Change the class of PEFT's plain LoRA and token layers to ours, in place, unless fast paths are off."""
    if not fast_paths_enabled():
        return
    for layer in layers:
        if type(layer) is LoraLinear and not has_lora_bias(layer):  # such a bias would have to be scaled too
            layer.__class__ = LeanLinear
        elif type(layer) is TrainableTokensLayer:
            layer.__class__ = LeanTokens


class LeanLinear(LoraLinear):
    """A LoRA layer that makes fewer large temporary tensors than PEFT's.

    PEFT casts the input to float32, which autocast casts back, and scales the full-width output. This skips the cast,
    and scales the low-rank activation between the two matrices.
    """

    def forward(self, inputs: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:  # type: ignore[override]
        adapters = active_lora_parts(self)
        if args or kwargs or adapters is None:
            return super().forward(inputs, *args, **kwargs)
        base = base_layer(self)
        if self.training and len(adapters) == 1 and _can_fuse(base, adapters[0], inputs.device.type):
            return _run_fused(base, adapters[0], inputs)
        output = base(inputs)
        autocast = torch.is_autocast_enabled(inputs.device.type)
        for adapter in adapters:
            adapter_inputs = inputs if autocast else inputs.to(adapter.down.weight.dtype)
            low_rank = adapter.down(adapter.dropout(adapter_inputs)) * adapter.scale
            output = (output + adapter.up(low_rank)).to(output.dtype)
        return output


def _can_fuse(base: Any, adapter: LoraParts, device_type: str) -> bool:
    """Return whether `_FusedLoRA` can replace the calls of the three layers.

    Each must be called if ZeRO-3 or a device map has hooked it, or if QLoRA has packed its weight. The compiler does
    its own fusing, and in PyTorch 2.11 it turns this function's gradient into zeros.
    """
    if torch.compiler.is_compiling():
        return False
    if not all(map(_is_plain_linear, (base, adapter.down, adapter.up))) or getattr(adapter.dropout, "p", None):
        return False
    if base.weight.requires_grad or (base.bias is not None and base.bias.requires_grad):
        return False
    if torch.is_autocast_enabled(device_type):
        return base.weight.dtype == torch.get_autocast_dtype(device_type)
    return base.weight.dtype == adapter.down.weight.dtype


def _is_plain_linear(layer: nn.Module) -> bool:
    is_hooked = layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer)
    return type(layer) is nn.Linear and not is_hooked


def _run_fused(base: Any, adapter: LoraParts, inputs: Tensor) -> Tensor:
    down = adapter.down.weight
    up = adapter.up.weight
    if torch.is_autocast_enabled(inputs.device.type):
        inputs = inputs.to(base.weight.dtype)
        down = down.to(base.weight.dtype)
        up = up.to(base.weight.dtype)
    operands = inputs.flatten(0, -2), down, up, base.weight, base.bias, adapter.scale
    # In a decoding step the products are small, and the call of an autograd function shows beside them.
    output = _FusedLoRA.apply(*operands) if torch.is_grad_enabled() else _fused_product(*operands)[0]
    return output.unflatten(0, inputs.shape[:-1])


def _fused_product(
    inputs: Tensor, down: Tensor, up: Tensor, weight: Tensor, bias: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    """Return the output of `_FusedLoRA`, and its low-rank activation."""
    low_rank = linear(inputs, down) * scale
    return linear(inputs, weight, bias).addmm_(low_rank, up.T), low_rank


class _FusedLoRA(torch.autograd.Function):
    """Computes y = x Wᵀ + b + s (x Aᵀ) Bᵀ, with W and b frozen. A is `down`, B is `up` and s is `scale`.

    In both passes the adapter's product is accumulated into the base's. Autograd would write it out, and then add it.
    """

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, down: Tensor, up: Tensor, weight: Tensor, bias: Any, scale: float) -> Tensor:
        output, low_rank = _fused_product(inputs, down, up, weight, bias, scale)
        ctx.scale = scale
        ctx.save_for_backward(inputs, down, up, weight, low_rank)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        inputs, down, up, weight, low_rank = ctx.saved_tensors
        if torch.is_grad_enabled():  # a second derivative needs the graph behind it
            low_rank = inputs @ down.T * ctx.scale
        needs_inputs, needs_down, needs_up, *_ = ctx.needs_input_grad
        grad_low_rank = linear(grad_output, up.T) * ctx.scale
        grad_inputs = linear(grad_output, weight.T).addmm_(grad_low_rank, down) if needs_inputs else None
        grad_down = grad_low_rank.T @ inputs if needs_down else None
        grad_up = grad_output.T @ low_rank if needs_up else None
        return grad_inputs, grad_down, grad_up, None, None, None


class LeanTokens(TrainableTokensLayer):
    """A trainable-token layer that calls the base layer, and overwrites the trained tokens' part of its output.

    PEFT copies the whole matrix in every pass, and takes a gradient of the same size. It also rounds the trained rows
    and all logits to the model's precision.
    """

    def forward(self, inputs: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:  # type: ignore[override]
        adapters = active_token_rows(self)
        if args or kwargs or len(adapters) != 1:
            return super().forward(inputs, *args, **kwargs)
        base = base_layer(self)
        output = base(inputs)
        rows = adapters[0].rows.to(output.device)
        token_ids = torch.tensor(adapters[0].token_ids, device=output.device)
        if isinstance(base, nn.Embedding):
            is_trained, row_index = (inputs.to(token_ids.device)[..., None] == token_ids).max(-1)
            embedded = rows[row_index].to(output.dtype)
            scale = embedding_scale(self)
            if scale is not None:
                embedded = embedded * scale.to(embedded)
            return torch.where(is_trained[..., None], embedded, output)
        with torch.autocast(output.device.type, enabled=False):
            logits = inputs.to(output) @ rows.to(output).T
        if base.bias is not None:
            logits = logits + base.bias[token_ids]
        return output.index_copy(-1, token_ids, logits)
