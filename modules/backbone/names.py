"""The names of a language model's modules, which depend on the class that holds it.

Qwen3.5 is published with a vision tower, and has its blocks at `model.language_model.layers`. Loaded as a causal LM it
has no tower, and has them at `model.layers`. An adapter's keys and targets spell out one or the other.
"""

import re
from collections.abc import Callable, Iterable
from typing import Any

from peft.utils.other import get_pattern_key
from torch import nn
from transformers import PreTrainedModel

PEFT_PREFIX = "base_model.model."
Rename = Callable[[str], str]
_DECODER_PATHS = ("model.language_model", "language_model.model", "model")
_FIELDS_WITH_NAMES = (
    "target_parameters",
    "exclude_modules",
    "modules_to_save",
    "trainable_token_indices",
)


def module_name(model: nn.Module, module: nn.Module) -> str:
    return next(name for name, candidate in model.named_modules() if candidate is module)


def rename_for(model: PreTrainedModel) -> Rename:
    """A function that gives the name, in this model, of a decoder's module or weight as any class names it."""
    decoder = model.get_decoder()
    path = module_name(model, decoder)
    if path not in _DECODER_PATHS:
        return lambda name: name
    paths = "|".join(map(re.escape, _DECODER_PATHS))
    children = "|".join(name for name, _ in decoder.named_children())
    pattern = re.compile(rf"^({re.escape(PEFT_PREFIX)})?(?:{paths})(?=\.(?:{children})\b)")
    return lambda name: pattern.sub(lambda match: (match[1] or "") + path, name)


def rename_adapter_config(config: Any, keys: Iterable[str], rename: Rename) -> None:
    """Make a LoRA configuration target the modules that `keys` adapt, under their new names.

    Its targets and patterns may be suffixes or regular expressions, which cannot be renamed. So they are resolved
    against `keys`, which must have the old names.
    """
    adapted = {key.removeprefix(PEFT_PREFIX).partition(".lora_")[0] for key in keys if ".lora_" in key}
    owners_of_parameters = tuple(f".{name.split('.')[-2]}" for name in config.target_parameters or () if "." in name)
    modules = [name for name in adapted if not name.replace(".base_layer", "").endswith(owners_of_parameters)]
    config.target_modules = sorted({rename(name) for name in modules})
    owners = {name.replace(".base_layer", "") for name in adapted.difference(modules)}
    parameters = {f"{owner}.{name.rpartition('.')[2]}" for owner in owners for name in config.target_parameters}
    for field in ("rank_pattern", "alpha_pattern"):
        pattern = getattr(config, field) or {}
        matches = {name: get_pattern_key(list(pattern), name) for name in sorted([*modules, *parameters])}
        setattr(config, field, {rename(name): pattern[key] for name, key in matches.items() if key in pattern})
    config.layers_to_transform = config.layers_pattern = None
    for field in _FIELDS_WITH_NAMES:
        value = getattr(config, field)
        if isinstance(value, dict):
            setattr(config, field, {rename(name): item for name, item in value.items()})
        elif isinstance(value, list | set) and all(isinstance(name, str) for name in value):
            setattr(config, field, sorted({rename(name) for name in value}))
