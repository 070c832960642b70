"""Checks of where weights go, and of the precision that comes out. Each returns what it has measured."""

import torch
from lightning.pytorch.utilities import move_data_to_device

from datamodules import InputError
from datamodules.batching import Packer
from gpu_checks.context import HOST, CheckContext, Skipped, relative_error, require
from modules.backbone import Backbone, ModelSource
from modules.backbone.rounding import MAX_GRADIENT_ERROR, bf16_gradient_error
from modules.backbone.source import DEFAULT_MODEL

FRAGILE_MODEL = "EleutherAI/pythia-70m"


def adapters_load_on_the_host(context: CheckContext) -> str:
    """Check that loading an adapter allocates nothing on GPU 0. Otherwise every rank would load through that GPU."""

    def allocations() -> int:
        return torch.cuda.memory_stats(0).get("allocation.all.allocated", 0) if context.device.type == "cuda" else 0

    folder = str(context.folder / "adapter")
    context.adapted(HOST, torch.float32).network.save_pretrained(folder)
    before = allocations()
    Backbone.of(ModelSource(folder), torch.float32)
    allocated = allocations() - before
    context.require_gpus(1)
    require(allocated == 0, f"loading made {allocated} allocations on GPU 0")
    return "no allocation on GPU 0"


@torch.no_grad()
def a_device_map_keeps_float32_logits(context: CheckContext) -> str:
    """Check that the logits stay the same, and float32, when the last block and the output layer lie elsewhere.

    They are offloaded to disk, and where the machine allows it, moved to the host and to a second GPU.
    """
    source = ModelSource(context.model)
    first = 0 if context.device.type == "cuda" else "cpu"
    rows, _ = Packer().pack([range(10, 42)])
    inputs = move_data_to_device((rows, torch.arange(32)), context.device)
    expected = Backbone.of(source, torch.bfloat16, device_map=context.device).logits(*inputs)
    places: list[str | int] = ["disk"]
    if context.device.type == "cuda":
        places.append("cpu")
    if torch.cuda.device_count() > 1:
        places.append(1)
    errors = []
    for place in places:
        device_map = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0"], first)
        device_map |= dict.fromkeys(["model.layers.1", "model.norm", "lm_head"], place)  # type: ignore[arg-type]
        mapped = Backbone.of(source, torch.bfloat16, device_map=device_map, offload_folder=context.folder / "offload")
        logits = mapped.logits(*inputs)
        require(logits.dtype == torch.float32, f"with the output layer on {place}, logits are {logits.dtype}")
        errors.append(relative_error(logits, expected))
    require(all(error < 1e-4 for error in errors), f"logits differ from those on one device by {errors}")
    return f"within {max(errors):.1g} of one device's, with the output layer on {', '.join(map(str, places))}"


def pythia_is_trained_in_float32(context: CheckContext) -> str:
    """Check that bf16 distorts Pythia's gradient past the limit for training in it, and not the default model's.

    This is the only check that downloads: two models, of 440 MB together.
    """
    try:
        fragile = bf16_gradient_error(ModelSource(FRAGILE_MODEL), context.device)
        healthy = bf16_gradient_error(ModelSource(DEFAULT_MODEL), context.device)
    except InputError as error:
        raise Skipped(str(error)) from error
    evidence = f"bf16 gradient error: Pythia-70m {fragile:.0%}, SmolLM2-135M {healthy:.0%}"
    require(healthy < MAX_GRADIENT_ERROR < fragile, evidence)
    return evidence
