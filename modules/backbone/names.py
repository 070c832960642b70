"""The names of a language model's modules, which depend on the class that holds it.

Qwen3.5 is published with a vision tower, and has its blocks at `model.language_model.layers`. Loaded as a causal LM it
has no tower, and has them at `model.layers`. An adapter's keys and targets spell out one or the other.
"""

import re
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from modules.backbone.peft_internals import (
    PEFT_PREFIX,
    adapted_module_name,
    is_lora_name,
    matching_pattern,
    unwrapped_name,
)

Rename = Callable[[str], str]
_DECODER_PATHS = ("model.language_model", "language_model.model", "model")
_FIELDS_WITH_NAMES = ("target_parameters", "exclude_modules", "modules_to_save", "trainable_token_indices")


def module_name(model: nn.Module, module: nn.Module) -> str:
    """Return the dotted name of `module` in `model`."""
    return next(name for name, candidate in model.named_modules() if candidate is module)


def rename_for(model: PreTrainedModel) -> Rename:
    """Return a function that turns any class's name for a module or weight of the decoder into this model's."""
    decoder = model.get_decoder()
    decoder_path = module_name(model, decoder)
    if decoder_path not in _DECODER_PATHS:
        return lambda name: name
    any_path = "|".join(map(re.escape, _DECODER_PATHS))
    any_child = "|".join(name for name, _ in decoder.named_children())
    pattern = re.compile(rf"^({re.escape(PEFT_PREFIX)})?(?:{any_path})(?=\.(?:{any_child})\b)")

    def with_decoder_path(match: re.Match[str]) -> str:
        return (match[1] or "") + decoder_path

    return lambda name: pattern.sub(with_decoder_path, name)


def rename_adapter_config(config: Any, keys: Iterable[str], rename: Rename) -> None:
    """Make a LoRA configuration target the modules that `keys` adapt, under their new names.

    Its targets and patterns may be suffixes or regular expressions, which cannot be renamed. So they are resolved
    against `keys`, which must have the old names.
    """
    modules, parameters = _adapted_names(config, keys)
    config.target_modules = sorted({rename(name) for name in modules})
    for field in ("rank_pattern", "alpha_pattern"):
        values_by_pattern = getattr(config, field) or {}
        values_by_name = {}
        for name in sorted([*modules, *parameters]):
            pattern = matching_pattern(list(values_by_pattern), name)
            if pattern is not None:
                values_by_name[rename(name)] = values_by_pattern[pattern]
        setattr(config, field, values_by_name)
    config.layers_to_transform = None
    config.layers_pattern = None
    for field in _FIELDS_WITH_NAMES:
        names = getattr(config, field)
        if isinstance(names, dict):
            setattr(config, field, {rename(name): token_ids for name, token_ids in names.items()})
        elif isinstance(names, list | set) and all(isinstance(name, str) for name in names):
            setattr(config, field, sorted({rename(name) for name in names}))


def _adapted_names(config: Any, keys: Iterable[str]) -> tuple[set[str], set[str]]:
    """Return the full names of the modules that `keys` adapt, and those of the bare parameters, such as experts'."""
    targets = config.target_parameters or ()
    owner_suffixes = tuple(f".{target.split('.')[-2]}" for target in targets if "." in target)
    modules: set[str] = set()
    parameters: set[str] = set()
    for name in {adapted_module_name(key) for key in keys if is_lora_name(key)}:
        owner = unwrapped_name(name)
        if owner.endswith(owner_suffixes):
            parameters.update(f"{owner}.{target.rpartition('.')[2]}" for target in targets)
        else:
            modules.add(name)
    return modules, parameters
