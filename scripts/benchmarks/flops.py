"""The arithmetic that a step cannot do without, and the rate at which this device multiplies matrices."""

import time

import torch
from torch import Tensor, nn


class Work:
    """Counts the linear maps' products while `on`: forward, and those that the backward pass will need.

    Attention, the optimiser and any recomputation are left out, so the count is a floor. Padding is in it.
    """

    def __init__(self, model: nn.Module) -> None:
        self.flops, self.tokens, self.on = 0, 0, False
        for each in model.modules():
            if isinstance(each, nn.Linear):
                each.register_forward_hook(self._multiplied)
            elif isinstance(each, nn.Embedding):
                each.register_forward_hook(self._embedded)

    def _multiplied(self, layer: nn.Linear, inputs: tuple[Tensor], _: Tensor) -> None:
        passes = 1 + torch.is_grad_enabled() * (inputs[0].requires_grad + layer.weight.requires_grad)
        self.flops += self.on * passes * 2 * inputs[0].numel() * layer.out_features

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
