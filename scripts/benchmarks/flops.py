"""The arithmetic that a step cannot do without, and the rate at which this device multiplies matrices."""

import time

import torch
from torch import Tensor, nn

from modules.backbone.kernels.lean import LeanLinear


class Work:
    """Counts the linear maps' products while `on`: forward, and those that the backward pass will need.

    Attention, the optimiser and any recomputation are left out, so the count is a floor. Padding is in it.
    """

    def __init__(self, model: nn.Module) -> None:
        self.flops, self.tokens, self.on = 0, 0, False
        adapted = [each for each in model.modules() if isinstance(each, LeanLinear)]
        inner = {part for each in adapted for part in each.modules()}  # a hook on one of these would slow its layer
        for each in adapted:
            each.register_forward_hook(self._adapted)
        for each in set(model.modules()) - inner:
            if isinstance(each, nn.Linear):
                each.register_forward_hook(
                    lambda layer, inputs, _: self._add(layer, inputs[0], inputs[0].requires_grad)
                )
            elif isinstance(each, nn.Embedding):
                each.register_forward_hook(self._embedded)

    def _adapted(self, layer: LeanLinear, inputs: tuple[Tensor], _: Tensor) -> None:
        self._add(layer.base_layer, x := inputs[0], x.requires_grad)
        for name in [] if layer.disable_adapters else filter(layer.lora_A.__contains__, layer.active_adapters):
            self._add(down := layer.lora_A[name], x, x.requires_grad)
            self._add(layer.lora_B[name], x, x.requires_grad or down.weight.requires_grad)

    def _add(self, layer: nn.Linear, x: Tensor, to_input: bool) -> None:
        passes = 1 + torch.is_grad_enabled() * (to_input + layer.weight.requires_grad)
        self.flops += self.on * passes * 2 * x.shape[:-1].numel() * layer.in_features * layer.out_features

    def _embedded(self, _: nn.Embedding, inputs: tuple[Tensor], __: Tensor) -> None:
        self.tokens += self.on * inputs[0].numel()


def now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def product_rate(dtype: torch.dtype, device: torch.device, size: int | None = None) -> float:
    """FLOP/s, in the fastest of ten products of large square matrices."""
    size = size or (2048 if device.type == "cpu" else 8192)
    matrix, times = torch.randn(size, size, dtype=dtype, device=device), []
    for _ in range(10):
        began = now(device)
        matrix @ matrix
        times.append(now(device) - began)
    return 2 * size**3 / min(times)


def describe_rate(rate: float, dtype: torch.dtype) -> dict[str, float]:
    """On a CPU."""
    peak = product_rate(dtype, torch.device("cpu"))
    return {"useful_gflops": round(rate / 1e9), "product_gflops": round(peak / 1e9), "share": round(rate / peak, 2)}
