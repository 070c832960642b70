"""Setting aside the kernels and the checkpoints through which a measurement cannot differentiate."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import CheckpointFunction
from transformers import PreTrainedModel


@contextmanager
def twice_differentiable(module: nn.Module) -> Iterator[None]:
    """Act as `differentiable`, and also set fused attention aside, which has no second derivative."""
    with differentiable(module), sdpa_kernel(SDPBackend.MATH):
        yield


@contextmanager
def differentiable(module: nn.Module) -> Iterator[None]:
    """Set aside what needs training's own weights, mode or backward pass.

    That is autocast, compiled code, checkpoints, cuDNN's RNNs, FlashAttention and FlexAttention.
    """
    with ExitStack() as stack:
        stack.enter_context(torch.enable_grad())
        for device_type in {weight.device.type for weight in module.parameters()} - {"meta"}:
            stack.enter_context(torch.autocast(device_type, enabled=False))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(_without_reentrant_checkpoints())
        if any(isinstance(submodule, nn.RNNBase) for submodule in module.modules()):
            stack.enter_context(torch.backends.cudnn.flags(enabled=False))

        def override(owner: object, name: str, value: object) -> None:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        for submodule in module.modules():
            if vars(submodule).get("gradient_checkpointing"):  # the gradient's graph would keep what is recomputed
                override(submodule, "gradient_checkpointing", False)
            if isinstance(submodule, PreTrainedModel):
                attention = submodule.config._attn_implementation or ""
                if "flash" in attention or "flex" in attention:
                    override(submodule.config, "_attn_implementation", "eager")
        yield


@contextmanager
def _without_reentrant_checkpoints() -> Iterator[None]:
    """Make a reentrant checkpoint call its function directly, as `autograd.grad` cannot pass through it."""
    already_replaced = "apply" in vars(CheckpointFunction)
    if not already_replaced:
        CheckpointFunction.apply = lambda run, _, *inputs: run(*inputs)  # type: ignore[method-assign]
    try:
        yield
    finally:
        if not already_replaced:
            del CheckpointFunction.apply  # which uncovers the inherited one
