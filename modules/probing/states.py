"""Reading every layer's states for a set of examples, in one forward pass each."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor, nn
from transformers import PreTrainedModel

from datamodules import InputError
from datamodules.batching import Packer
from datamodules.probing import ProbeSet
from datamodules.sequences import in_chunks
from modules.backbone import ModelSource, Taps
from modules.backbone.blocks import find_language_model, find_layer_list
from modules.backbone.masks import takes_trees
from modules.isolation import undisturbed
from modules.memory_limits import free_bytes
from modules.probing.hooked import Forward, call_module, has_plain_forward, read_hooked_outputs
from modules.probing.texts import tokenise_probe_data
from modules.ranks import failing_together, rank_and_count, sum_over_ranks

FITTING_COPIES = 4  # of the states, with all that a fit makes of them, at the most
Layers = Sequence[int] | Sequence[str]


@torch.no_grad()
def read_states(
    module: nn.Module,
    data: ProbeSet,
    layers: Layers | None = None,
    forward: Forward | None = None,
    batch_size: int = 16,
    keep_on: Literal["device", "host", "either"] = "device",
) -> Tensor:
    """Return the examples' states, [layers, examples, hidden], in float32.

    A language model's examples are packed into prefix trees, and no block past the last of `layers` runs. Any other
    module is called on stacks of examples of one shape. Ranks share the work, and all get the result.

    Args:
        module: A glassfit module, a `Subject`, a Hugging Face model, or any other module.
        data: The examples, and where in each to read.
        layers: Numbers of blocks, or in another module also names of submodules. By default see `choose_layers`.
        forward: For another module, `forward(module, inputs)` runs a stack of examples. By default the module is
            called, or the Hugging Face model in it.
        batch_size: How many examples to run at once.
        keep_on: Where they go. `either` is the module's device if there is room to fit probes there, or else the host.
    """
    data = tokenise_probe_data(module, data)
    layers = choose_layers(module, layers)
    rank, world_size = rank_and_count()
    if _has_backbone(module):
        module.configure_model()  # type: ignore[operator]
    language_model = _packable_model(module, data, layers, forward)
    if language_model is not None:
        read = partial(_read_packed, language_model)
        batches = list(in_chunks(range(len(data.examples)), batch_size))
    else:
        by_shape = defaultdict(list)  # so that nothing is padded
        for index, example in enumerate(data.examples):
            by_shape[torch.as_tensor(example).shape].append(index)
        read = partial(read_hooked_outputs, module, forward or call_module)
        batches = [batch for indices in by_shape.values() for batch in in_chunks(indices, batch_size)]

    steps = list(in_chunks(batches, world_size))  # each holds a batch for every rank, or the last one for some
    states = None
    with undisturbed(module), failing_together():
        for done, rank_batches in enumerate(steps, 1):
            batch = rank_batches[rank % len(rank_batches)]  # under ZeRO-3 no rank may sit a pass out
            batch_states = read(data, layers, batch)
            if states is None:
                shape = (len(layers), len(data.examples), batch_states.shape[2])
                needed = FITTING_COPIES * math.prod(shape) * batch_states.element_size()
                on_host = keep_on == "host" or (keep_on == "either" and needed > free_bytes(batch_states.device))
                states = batch_states.new_zeros(shape, device="cpu" if on_host else batch_states.device)
            if rank < len(rank_batches):
                states[:, batch] = batch_states.to(states.device)
            if on_batch := getattr(module, "on_batch", None):
                on_batch(done, len(steps))
    assert states is not None
    for layer_states in states:  # those on the host may have to go by way of the GPU
        sum_over_ranks(layer_states)
    return states


def choose_layers(module: nn.Module, layers: Layers | None = None) -> list[Any]:
    """Check that the module has these layers, or choose its default ones. This loads no weights.

    The default is a language model's blocks, as far as a glassfit module trains them. In any other module it is the
    longest list of submodules.
    """
    names: set[str] = set()
    if _has_backbone(module):
        source: Any = module.source
        depth = source.depth
        default_count = getattr(module, "last_adapted_layer", depth - 1) + 1
    else:
        depth = len(find_layer_list(module))
        default_count = depth
        names = {name for name, _ in module.named_modules()}
    chosen = list(range(default_count) if layers is None else layers)
    if not chosen:
        raise InputError('Name the submodules to probe, as in layers=["encoder.0", "encoder.1"].')
    if unknown := [layer for layer in chosen if layer not in names and layer not in range(depth)]:
        known = f"The blocks are 0 to {depth - 1}" if depth else "Name submodules"
        raise InputError(f"There is no layer {unknown[0]!r} to probe. {known}.")
    return chosen


def _has_backbone(module: nn.Module) -> bool:
    """Return whether this is a module of glassfit's, which knows its depth before `configure_model` loads it."""
    return isinstance(getattr(module, "source", None), ModelSource)


def _packable_model(
    module: nn.Module, data: ProbeSet, layers: list[Any], forward: Forward | None
) -> PreTrainedModel | None:
    """Return the causal language model to read through taps, or None if the module's own forward pass must run."""
    if _has_backbone(module):
        return module.backbone.model  # type: ignore[union-attr, return-value]
    model = find_language_model(module)
    if model is None or forward or not takes_trees(model) or any(isinstance(layer, str) for layer in layers):
        return None
    example = torch.as_tensor(data.examples[0])
    is_token_ids = example.dim() == 1 and not example.is_floating_point()
    is_bidirectional = getattr(model.config, "use_bidirectional_attention", False)
    return model if is_token_ids and not is_bidirectional and not has_plain_forward(module, example) else None


def _read_packed(model: PreTrainedModel, data: ProbeSet, layers: list[int], batch: Sequence[int]) -> Tensor:
    """Return [layers, batch, hidden]: each example's mean state over the tokens at its position."""
    device = next(model.get_input_embeddings().parameters()).device
    packer = Packer.for_model(takes_trees(model))
    rows, slots = packer.pack([np.asarray(data.examples[index]).tolist() for index in batch])
    states = Taps(model).run(move_data_to_device(rows, device), layers)
    read_slots = [data.select_tokens(index, path) for index, path in zip(batch, slots, strict=True)]
    layer_means = []
    for layer in layers:
        flat_states = states[layer].flatten(0, 1).to(device)
        layer_means.append(torch.stack([flat_states[selected].float().mean(0) for selected in read_slots]))
    return torch.stack(layer_means)
