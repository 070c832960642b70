"""A cheaper pass through a LoRA layer than PEFT's."""

from typing import Any, cast

import torch
from peft.tuners import lora
from torch import Tensor, nn


class LeanLinear(lora.Linear):
    """PEFT widens the input, which autocast narrows again, and scales the wide output. This scales the thin middle."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args or kwargs or self.lora_variant or self.merged_adapters or self._disable_adapters:
            return super().forward(x, *args, **kwargs)
        names = [name for name in self.active_adapters if name in self.lora_A]
        if self.training and len(names) == 1 and (fused := self._fused(x, names[0])) is not None:
            return fused
        result = self.base_layer(x)
        for name in names:
            down, up = self.lora_A[name], self.lora_B[name]
            own = x if torch.is_autocast_enabled(x.device.type) else x.to(cast(Tensor, down.weight).dtype)
            result = (result + up(down(self.lora_dropout[name](own)) * self.scaling[name])).to(result.dtype)
        return result

    def _fused(self, x: Tensor, name: str) -> Tensor | None:
        """None where the three maps must each be called: ZeRO-3 and device maps hook them, and QLoRA's is packed."""
        maps: list[Any] = [self.base_layer, self.lora_A[name], self.lora_B[name]]
        if not all(map(_is_plain, maps)) or getattr(self.lora_dropout[name], "p", None):
            return None
        (weight, down, up), bias, device = (each.weight for each in maps), maps[0].bias, x.device.type
        if torch.is_autocast_enabled(device) and weight.dtype == torch.get_autocast_dtype(device):
            x, down, up = x.to(weight.dtype), down.to(weight.dtype), up.to(weight.dtype)
        elif torch.is_autocast_enabled(device) or down.dtype != weight.dtype:
            return None
        if weight.requires_grad or (bias is not None and bias.requires_grad):
            return None
        return _Adapted.apply(x.flatten(0, -2), down, up, weight, bias, self.scaling[name]).unflatten(0, x.shape[:-1])


class _Adapted(torch.autograd.Function):
    """y = x Wᵀ + b + s (x Aᵀ) Bᵀ, with W and b frozen.

    Both ways, the adapter's product is accumulated into the base's. Autograd would write it out whole, and then add it.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, down: Tensor, up: Tensor, weight: Tensor, bias: Any, scale: float) -> Tensor:
        middle, ctx.scale = x @ down.T * scale, scale
        ctx.save_for_backward(x, down, up, weight, middle)
        return nn.functional.linear(x, weight, bias).addmm_(middle, up.T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, down, up, weight, middle = ctx.saved_tensors
        if torch.is_grad_enabled():  # a second derivative needs the graph behind it
            middle = x @ down.T * ctx.scale
        at_middle, (for_x, for_down, for_up, *_) = grad @ up * ctx.scale, ctx.needs_input_grad
        at_x = (grad @ weight).addmm_(at_middle, down) if for_x else None
        return at_x, at_middle.T @ x if for_down else None, grad.T @ middle if for_up else None, None, None, None


def _is_plain(layer: nn.Module) -> bool:
    return type(layer) is nn.Linear and not (
        layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer)
    )
