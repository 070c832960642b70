"""Checks of the kernels that a GPU runs. Each returns what it has measured."""

from typing import Any

import torch
from lightning.pytorch.utilities import move_data_to_device
from torch.profiler import ProfilerActivity, profile

from benchmarks.flops import now
from datamodules.batching import Packer
from datamodules.text.batches import pack_prompts
from gpu_checks.bench import DEPTH, HOST, Bench, Skipped, adapter_gradient, branching_texts, relative_error, require
from modules.backbone import Backbone, ModelSource, generate
from modules.backbone.kernels import flex
from modules.backbone.kernels.attention import use_flex_attention
from modules.curvature import Gauge

BF16_TOLERANCE = 0.1  # of a gradient's norm; rounding alone gives about a hundredth


def curvature_equals_the_hosts(bench: Bench) -> str:
    """A hub kernel has no second derivative, so the monitor's own check or this comparison would fail on one."""

    def loss(backbone: Any, rows: Any) -> torch.Tensor:
        logits = backbone.logits(rows, torch.arange(rows.input_ids.numel() - 1, device=rows.input_ids.device))
        return torch.nn.functional.cross_entropy(logits, rows.input_ids.flatten()[1:])

    def top_eigenvalue(device: torch.device) -> float:
        model = ModelSource(bench.model).load_base(torch.float32, device_map=device)  # this is when they are swapped in
        require(not getattr(model, "use_kernels", False), "transformers has swapped in hub kernels")
        backbone, gauge = Backbone(model, None), Gauge(parameters=r"layers\.0\.", top=1, smallest=False)
        batches = [move_data_to_device(Packer("flat").pack([range(10, 42)])[0], device)]
        gauge.plan(backbone, loss, batches)
        with gauge.hessian(backbone, loss, batches, graphs_to_keep=1) as hessian:
            return gauge.measure(hessian).eigenpairs.largest[0]

    found, expected = top_eigenvalue(bench.device), top_eigenvalue(HOST)
    evidence = f"top eigenvalue {found:.4g}, on the host {expected:.4g}"
    require(abs(found - expected) < 0.01 * abs(expected), evidence)
    return evidence


def sdpa_avoids_cudnn(bench: Bench) -> str:
    """In training with recomputation and in generation, on trees and on flat rows."""
    texts, backbone = branching_texts(128), bench.adapted(bench.device, torch.bfloat16)
    expected = adapter_gradient(bench.adapted(HOST, torch.float32), texts, "flat")
    errors = []
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        for layout in ("tree", "flat"):
            errors.append(relative_error(adapter_gradient(backbone.train(), texts, layout), expected))
            uneven = [(text[: len(text) - n], 4) for n, text in enumerate(texts)]
            prompts = move_data_to_device(pack_prompts(Packer(layout), uneven), bench.device)
            with torch.autocast(bench.device.type, torch.bfloat16):
                generate(backbone.eval(), prompts.rows, prompts.tips, prompts.limits, ())
    prefix = "aten::_scaled_dot_product_"
    names = {event.name for event in profiler.events() if event.name.startswith(prefix)}
    kernels = ", ".join(sorted(name.removeprefix(prefix) for name in names if "backward" not in name))
    require(bool(names) and not any("cudnn" in name for name in names), f"SDPA ran on: {kernels}")
    require(all(error < BF16_TOLERANCE for error in errors), f"bf16 gradients are off by {errors}")
    return f"{kernels}; gradient within {max(errors):.1%} of float32"


def flex_attention_equals_sdpa(bench: Bench) -> str:
    """It also times both, which tells whether `--model.flex_attention true` pays on this card."""
    texts = branching_texts(4 * flex.LEAST_WIDTH if bench.device.type == "cuda" else 128)
    backbone = bench.adapted(bench.device, torch.bfloat16)

    def timed_gradient() -> tuple[torch.Tensor, float]:
        adapter_gradient(backbone, texts, "tree")  # this one may compile
        began = now(bench.device)
        gradient = adapter_gradient(backbone, texts, "tree")
        return gradient, now(bench.device) - began

    expected, sdpa_seconds = timed_gradient()
    use_flex_attention(backbone.model)
    before = sum(flex.compiled_kernel.cache_info()[:2])
    found, flex_seconds = timed_gradient()
    calls = sum(flex.compiled_kernel.cache_info()[:2]) - before
    error = relative_error(found, expected)
    require(error < BF16_TOLERANCE, f"its gradient is {error:.1%} off SDPA's")
    if bench.device.type != "cuda":
        raise Skipped("needs a GPU")
    require(calls >= 2 * DEPTH, "the rule did not choose FlexAttention")
    return f"gradient within {error:.1%} of SDPA's; {1000 * flex_seconds:.0f} ms against {1000 * sdpa_seconds:.0f} ms"
