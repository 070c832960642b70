"""Count the arithmetic that a training step cannot do without, and measure how fast a device multiplies matrices."""

import time

import torch
from torch import Tensor, nn

from modules.backbone.kernels.lean import LeanLinear
from modules.backbone.kernels.products import linear


class FlopCounter:
    """Counts tokens, and the FLOPs of the linear layers' products, in the forward passes that run while `enabled`.

    Each forward product is counted together with those that its backward pass will need. Attention, the optimiser and
    any recomputation are left out, so the count is a lower bound. Padding is included. With `only_tokens` it
    puts no hook inside a block, where it would break a compiled graph.
    """

    def __init__(self, model: nn.Module, only_tokens: bool = False) -> None:
        self.flops = 0
        self.tokens = 0
        self.enabled = False
        # Under ZeRO-3, a hook that touched a released weight would have it gathered, and so upset the prefetching.
        self._trained = {
            layer for layer in model.modules() if any(weight.requires_grad for weight in layer.parameters(False))
        }
        lora_parts: set[nn.Module] = set()  # a hook on one of these would slow the LoRA layer that holds it
        for module in model.modules():
            if isinstance(module, LeanLinear) and not only_tokens:
                module.register_forward_hook(self._count_lora_layer)
                lora_parts.update(module.modules())
        for module in set(model.modules()) - lora_parts:
            if isinstance(module, nn.Linear) and not only_tokens:
                module.register_forward_hook(self._count_linear_layer)
            elif isinstance(module, nn.Embedding):
                module.register_forward_hook(self._count_tokens)

    def _count_linear_layer(self, layer: nn.Linear, inputs: tuple[Tensor], _: Tensor) -> None:
        self._count_products(layer, inputs[0], inputs[0].requires_grad)

    def _count_lora_layer(self, layer: LeanLinear, inputs: tuple[Tensor], _: Tensor) -> None:
        states = inputs[0]
        self._count_products(layer.base_layer, states, states.requires_grad)
        if layer.disable_adapters:
            return
        for adapter in layer.active_adapters:
            if adapter in layer.lora_A:
                down = layer.lora_A[adapter]
                self._count_products(down, states, states.requires_grad)
                self._count_products(layer.lora_B[adapter], states, states.requires_grad or down in self._trained)

    def _count_products(self, layer: nn.Linear, states: Tensor, input_needs_gradient: bool) -> None:
        """Add the forward product, and one more for each of the input and the weight that will get a gradient."""
        if not self.enabled:
            return
        products = 1
        if torch.is_grad_enabled():
            products += int(input_needs_gradient) + int(layer in self._trained)
        tokens = states.shape[:-1].numel()
        self.flops += products * 2 * tokens * layer.in_features * layer.out_features

    def _count_tokens(self, _: nn.Embedding, inputs: tuple[Tensor], __: Tensor) -> None:
        if self.enabled:
            self.tokens += inputs[0].numel()


def now(device: torch.device) -> float:
    """Return the clock's reading in seconds, once the device has finished its queued work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def product_rate(dtype: torch.dtype, device: torch.device, size: int | None = None) -> float:
    """Return the FLOP/s of the fastest of ten products of large square matrices."""
    size = size or (2048 if device.type == "cpu" else 8192)
    matrix = torch.randn(size, size, dtype=dtype, device=device)
    seconds = []
    for _ in range(10):
        began = now(device)
        with torch.no_grad():
            linear(matrix, matrix)  # by the faster of MKL and oneDNN
        seconds.append(now(device) - began)
    return 2 * size**3 / min(seconds)


def describe_rate(rate: float, dtype: torch.dtype) -> dict[str, float]:
    """Return a rate in GFLOP/s, beside the CPU's rate on a large matrix product and the fraction that it reaches."""
    peak = product_rate(dtype, torch.device("cpu"))
    return {"useful_gflops": round(rate / 1e9), "product_gflops": round(peak / 1e9), "share": round(rate / peak, 2)}
