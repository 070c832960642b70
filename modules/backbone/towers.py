"""The vision and audio towers of a multimodal model. Text never passes through them, so they do not train."""

from typing import Any

from torch import nn
from transformers import PreTrainedModel


def tower_parameters(model: PreTrainedModel) -> set[nn.Parameter]:
    """Return a multimodal model's parameters outside its language model and its head. A text model has none."""
    prefixes = tower_prefixes(model)
    return {weight for name, weight in model.named_parameters() if name.startswith(prefixes)}


def tower_prefixes(model: PreTrainedModel) -> tuple[str, ...]:
    """Return how the names of those parameters begin, such as `model.visual.`."""
    if model.config.get_text_config() is model.config:
        return ()
    decoder = model.get_decoder()
    if decoder is model.base_model:
        return ()
    prefix = "" if model.base_model is model else f"{model.base_model_prefix}."
    children = model.base_model.named_children()
    return tuple(f"{prefix}{name}." for name, child in children if decoder not in child.modules())


def drop_towers(checkpoint: dict[str, Any], module: nn.Module, model: PreTrainedModel) -> None:
    """Remove tower weights, and their places in the optimiser, from a checkpoint. glassfit 0.1 stored them."""
    towers = tower_parameters(model)
    tower_names = {name for name, weight in module.named_parameters() if weight in towers}
    names = list(checkpoint["state_dict"])  # in the optimiser's order
    kept = [index for index, name in enumerate(names) if name not in tower_names]
    if len(kept) == len(names):
        return
    checkpoint["state_dict"] = {names[index]: checkpoint["state_dict"][names[index]] for index in kept}
    for optimizer in checkpoint.get("optimizer_states", []):
        states = optimizer["state"]
        optimizer["state"] = {new: states[old] for new, old in enumerate(kept) if old in states}
        optimizer["param_groups"][0]["params"] = list(range(len(kept)))
