"""Checks of the kernels that a GPU runs. Each returns what it has measured."""

from typing import Any

import torch
from lightning.pytorch.utilities import move_data_to_device
from torch.profiler import ProfilerActivity, profile

from benchmarks.flops import now
from datamodules.batching import Packer
from datamodules.text.batches import pack_prompts
from gpu_checks.context import (
    DEPTH,
    HOST,
    CheckContext,
    Skipped,
    adapter_gradient,
    branching_texts,
    relative_error,
    require,
)
from modules.backbone import Backbone, ModelSource, generate
from modules.backbone.kernels import flex
from modules.backbone.kernels.attention import use_flex_attention
from modules.curvature import CurvatureEstimator
from modules.curvature.planning import plan_measurement

BF16_TOLERANCE = 0.1  # of a gradient's norm; rounding alone gives about a hundredth


def curvature_equals_the_hosts(context: CheckContext) -> str:
    """Check that the top Hessian eigenvalue on the device is within 1% of the CPU's.

    A hub kernel has no second derivative, so the monitor's own check or this comparison would fail on one.
    """

    def loss(backbone: Any, rows: Any) -> torch.Tensor:
        logits = backbone.logits(rows, torch.arange(rows.input_ids.numel() - 1, device=rows.input_ids.device))
        return torch.nn.functional.cross_entropy(logits, rows.input_ids.flatten()[1:])

    def top_eigenvalue(device: torch.device) -> float:
        # transformers swaps in hub kernels as it loads a model onto a GPU, so load straight onto the device.
        model = ModelSource(context.model).load_base(torch.float32, device_map=device)
        require(not getattr(model, "use_kernels", False), "transformers has swapped in hub kernels")
        backbone = Backbone(model, None)
        estimator = CurvatureEstimator(parameters=r"layers\.0\.", top=1, smallest=False)
        rows, _ = Packer("flat").pack([range(10, 42)])
        batches = [move_data_to_device(rows, device)]
        plan_measurement(estimator, backbone, loss, batches)
        with estimator.hessian(backbone, loss, batches, graphs_to_keep=1) as hessian:
            return estimator.measure(hessian).eigenpairs.largest[0]

    actual = top_eigenvalue(context.device)
    expected = top_eigenvalue(HOST)
    evidence = f"top eigenvalue {actual:.4g}, on the host {expected:.4g}"
    require(abs(actual - expected) < 0.01 * abs(expected), evidence)
    return evidence


def sdpa_avoids_cudnn(context: CheckContext) -> str:
    """Check that no cuDNN attention runs, in training with recomputation or in generation, on trees or flat rows."""
    texts = branching_texts(128)
    backbone = context.adapted(context.device, torch.bfloat16)
    expected = adapter_gradient(context.adapted(HOST, torch.float32), texts, "flat")
    errors = []
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        for layout in ("tree", "flat"):
            errors.append(relative_error(adapter_gradient(backbone.train(), texts, layout), expected))
            uneven = [(text[: len(text) - index], 4) for index, text in enumerate(texts)]
            prompts = move_data_to_device(pack_prompts(Packer(layout), uneven), context.device)
            with torch.autocast(context.device.type, torch.bfloat16):
                generate(backbone.eval(), prompts.rows, prompts.tips, prompts.limits, ())
    prefix = "aten::_scaled_dot_product_"
    names = {event.name for event in profiler.events() if event.name.startswith(prefix)}
    kernels = ", ".join(sorted(name.removeprefix(prefix) for name in names if "backward" not in name))
    require(bool(names) and not any("cudnn" in name for name in names), f"SDPA ran on: {kernels}")
    require(all(error < BF16_TOLERANCE for error in errors), f"bf16 gradients are off by {errors}")
    return f"{kernels}; gradient within {max(errors):.1%} of float32"


def flex_attention_equals_sdpa(context: CheckContext) -> str:
    """Check that FlexAttention runs, and gives SDPA's gradient.

    Both are timed, which tells whether `--model.flex_attention true` pays on this card.
    """
    texts = branching_texts(4 * flex.LEAST_WIDTH if context.device.type == "cuda" else 128)
    backbone = context.adapted(context.device, torch.bfloat16)

    def timed_gradient() -> tuple[torch.Tensor, float]:
        adapter_gradient(backbone, texts, "tree")  # this one may compile
        began = now(context.device)
        gradient = adapter_gradient(backbone, texts, "tree")
        return gradient, now(context.device) - began

    def kernel_calls() -> int:
        cache = flex.compiled_kernel.cache_info()
        return cache.hits + cache.misses

    expected, sdpa_seconds = timed_gradient()
    use_flex_attention(backbone.model)
    calls_before = kernel_calls()
    actual, flex_seconds = timed_gradient()
    calls = kernel_calls() - calls_before
    error = relative_error(actual, expected)
    require(error < BF16_TOLERANCE, f"its gradient is {error:.1%} off SDPA's")
    if context.device.type != "cuda":
        raise Skipped("needs a GPU")
    require(calls >= 2 * DEPTH, "the rule did not choose FlexAttention")
    return f"gradient within {error:.1%} of SDPA's; {1000 * flex_seconds:.0f} ms against {1000 * sdpa_seconds:.0f} ms"


def compiled_blocks_equal_plain_ones(context: CheckContext) -> str:
    """Check that compiled blocks give the float32 gradient, with recomputation and after a change of length."""
    context.require_gpus(1)
    backbone = context.adapted(context.device, torch.bfloat16)
    backbone.compiles = True
    errors = []
    for layout, width in (("flat", 128), ("tree", 128), ("tree", 192)):
        texts = branching_texts(width)
        expected = adapter_gradient(context.adapted(HOST, torch.float32), texts, "flat")
        errors.append(relative_error(adapter_gradient(backbone, texts, layout), expected))
    require(all(error < BF16_TOLERANCE for error in errors), f"bf16 gradients are off by {errors}")
    return f"gradient within {max(errors):.1%} of float32"
