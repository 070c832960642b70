"""All that glassfit relies on in PEFT beyond its top-level API: layer classes, private attributes and key names.

When PEFT is upgraded, this is the file to check.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from peft import PeftModel
from peft.tuners import lora, trainable_tokens
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import SAFETENSORS_WEIGHTS_NAME
from peft.utils.other import AuxiliaryTrainingWrapper, TrainableTokensWrapper, get_pattern_key
from torch import Tensor, nn

from modules.ranks import gather_weight

ADAPTER_WEIGHTS_FILE = SAFETENSORS_WEIGHTS_NAME
LoraLinear = lora.Linear
TrainableTokensLayer = trainable_tokens.TrainableTokensLayer

# ---- The names of parameters, and the keys of a saved adapter

PEFT_PREFIX = "base_model.model."  # what a PeftModel puts before each name of the model in it


def is_lora_name(name: str) -> bool:
    """Return whether a module or a parameter of this name belongs to a LoRA adapter, and not to the base model."""
    return ".lora_" in name


def is_adapter_name(name: str) -> bool:
    """Return whether a parameter of this name is a LoRA matrix or trained token rows, frozen copies included."""
    return is_lora_name(name) or ".trainable_tokens_" in name


def is_module_copy_name(name: str) -> bool:
    """Return whether the name lies in an adapter's own copy of a whole module, one of its `modules_to_save`."""
    return ".modules_to_save." in name


def unwrapped_name(name: str) -> str:
    """Return the name that a module had before an adapter wrapped it."""
    return name.replace(".base_layer", "")


def adapted_module_name(key: str) -> str:
    """Return the name of the module that a saved LoRA matrix adapts."""
    return key.removeprefix(PEFT_PREFIX).partition(".lora_")[0]


def saved_weight_keys(module_name: str) -> list[str]:
    """Return the keys under which a module's whole weight may be saved, which depend on what wraps the module."""
    return [
        f"{PEFT_PREFIX}{module_name}{wrapper}.weight" for wrapper in ("", ".base_layer", ".token_adapter.base_layer")
    ]


def is_vocabulary_matrix_key(key: str) -> bool:
    """Return whether the key is that of a whole embedding or output layer."""
    layers = "embed_tokens|embed_in|wte|word_embeddings|lm_head|embed_out"
    return bool(re.search(rf"\.({layers})(\.token_adapter)?(\.base_layer)?\.weight", key))


def duplicate_keys(keys: Sequence[str], tied_embedding: str | None) -> dict[str, str]:
    """Map each key that PEFT may save but does not load to the key under which it loads the same tensor.

    Args:
        keys: The keys of a saved adapter.
        tied_embedding: The embedding's module name, if the model has no output layer with a weight of its own.
    """
    loaded_as = {key: key.replace(".modules_to_save.", ".") for key in keys if is_module_copy_name(key)}
    if tied_embedding is not None:
        token_rows = "token_adapter.trainable_tokens_delta"
        loaded_as[f"{PEFT_PREFIX}lm_head.{token_rows}"] = f"{PEFT_PREFIX}{tied_embedding}.{token_rows}"
    return loaded_as


def matching_pattern(patterns: Sequence[str], module_name: str) -> str | None:
    """Return the key of a `rank_pattern` or an `alpha_pattern` that PEFT applies to a module, if any."""
    pattern = get_pattern_key(list(patterns), module_name)
    return pattern if pattern in patterns else None


# ---- Finding and switching the layers of an adapter


def find_adapter_layers(model: nn.Module) -> list[Any]:
    """Return every module that has a switch for adapters."""
    return [module for module in model.modules() if isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper)]


def switch_adapter(layer: Any, name: str, enabled: bool) -> None:
    """Select a layer's adapter, and turn it on or off. PEFT's own switches would also change `requires_grad`."""
    layer._active_adapter = [name]
    layer._disable_adapters = not enabled


def is_lora_layer(module: nn.Module) -> bool:
    return isinstance(module, lora.LoraLayer)


def unwrapped_head(head: nn.Module) -> Any:
    """Return the output layer inside any wrapper for trained tokens or a trained copy.

    Read its sizes from this one: the copy that PEFT makes of a tied output layer has them swapped.
    """
    return getattr(head, "original_module", head)


def expose_head_attributes(layers: Sequence[Any]) -> None:
    """Give an output layer that is wrapped for trained tokens the sizes and the bias of the layer inside."""
    for layer in layers:
        if isinstance(layer, TrainableTokensWrapper) and isinstance(layer.original_module, nn.Linear):
            head = layer.original_module
            vars(layer).update(in_features=head.in_features, out_features=head.out_features, bias=head.bias)


# ---- What a layer computes with


class LoraParts(NamedTuple):
    """One adapter of one linear layer, which adds `up(down(dropout(inputs))) * scale` to its output."""

    down: Any
    up: Any
    dropout: Any
    scale: float


class TokenRows(NamedTuple):
    """The rows, [tokens, hidden], that one adapter puts in place of those of an embedding or an output layer."""

    token_ids: list[int]
    rows: Tensor


def base_layer(layer: Any) -> Any:
    """Return the base model's layer that a LoRA or token layer wraps."""
    return layer.base_layer


def has_lora_bias(layer: LoraLinear) -> bool:
    return any(layer.lora_bias.values())


def active_lora_parts(layer: LoraLinear) -> list[LoraParts] | None:
    """Return the layer's active adapters, or None if it is switched off, merged, or a variant such as DoRA."""
    if layer.lora_variant or layer.merged_adapters or layer._disable_adapters:
        return None
    return [
        LoraParts(layer.lora_A[name], layer.lora_B[name], layer.lora_dropout[name], layer.scaling[name])
        for name in layer.active_adapters
        if name in layer.lora_A
    ]


def active_token_rows(layer: TrainableTokensLayer) -> list[TokenRows]:
    """Return the rows of the layer's active adapters. There are none if it is switched off or merged."""
    if layer.merged or layer.disable_adapters:
        return []
    return [
        TokenRows(layer.token_indices[name], layer.trainable_tokens_delta[name])
        for name in layer.active_adapters
        if name in layer.trainable_tokens_delta
    ]


def embedding_scale(layer: TrainableTokensLayer) -> Tensor | None:
    """Return the factor by which the wrapped embedding scales its rows, as Gemma's does."""
    return layer._get_embed_scale()


# ---- Working round PEFT's limits


@contextmanager
def reading_sharded_rows() -> Iterator[None]:
    """Let PEFT set up trainable tokens on any device. Its own way to read rows that ZeRO-3 has sharded assumes CUDA."""

    def gather_rows(layer: TrainableTokensLayer, weight: Tensor, rows: Tensor, embed_dim: int) -> Tensor:
        return gather_weight(weight)[rows]

    layer_class: Any = TrainableTokensLayer
    original = layer_class._collect_token_weights
    layer_class._collect_token_weights = gather_rows
    try:
        yield
    finally:
        layer_class._collect_token_weights = original


@contextmanager
def allowing_other_experts(network: PeftModel, first_adapter: str) -> Iterator[None]:
    """Let a second adapter be added that reaches the experts of other blocks than the first does.

    PEFT refuses that, in case the two target different weights of one block. Ours target all of them.
    """
    config: Any = network.peft_config[first_adapter]
    targets = config.target_parameters
    config.target_parameters = None
    try:
        yield
    finally:
        config.target_parameters = targets


def gather_weights_with_their_readers(layers: Sequence[Any]) -> None:
    """Tell ZeRO-3 of the weights that these layers read from their children without calling them.

    It gathers a module's weights only when that module is called.
    """
    from deepspeed.runtime.zero import register_external_parameter
    from deepspeed.utils import set_z3_leaf_module

    for layer in layers:
        if isinstance(layer, lora.ParamWrapper):
            set_z3_leaf_module(layer, True)
        elif isinstance(layer, TrainableTokensLayer):  # a leaf needs an input with a gradient, and token ids have none
            for weight in _weights_read_by(layer):
                register_external_parameter(layer, weight)


def _weights_read_by(layer: TrainableTokensLayer) -> list[Tensor]:
    base: Any = layer.base_layer
    weights = list(layer.trainable_tokens_delta.values())
    if getattr(base, "bias", None) is not None:
        weights.append(base.bias)
    if type(layer) is TrainableTokensLayer:  # our faster subclass calls the base layer instead
        weights.append(base.weight)
    return weights
