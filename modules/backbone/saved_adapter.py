"""Loading a saved PEFT adapter, whoever trained it and in whichever class. No key of it is ignored."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from tempfile import TemporaryDirectory
from typing import Any

from peft import LoraConfig, PeftConfig, PeftModel, load_peft_weights
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel

from datamodules.errors import InputError, setting
from modules.backbone.loading import damaged_weights_error, loading
from modules.backbone.lora import peft_task
from modules.backbone.lora_settings import merge_advice
from modules.backbone.master_weights import widen_trained_weights
from modules.backbone.names import module_name, rename_adapter_config, rename_for
from modules.backbone.peft_internals import (
    ADAPTER_WEIGHTS_FILE,
    PEFT_PREFIX,
    duplicate_keys,
    is_lora_name,
    is_vocabulary_matrix_key,
    reading_sharded_rows,
    saved_weight_keys,
)
from modules.backbone.towers import tower_prefixes
from modules.ranks import gather_weight

_OUTPUT_LAYER = re.compile(r"(^|\.)(lm_head|embed_out)(\.|$)")
_SUBTRACTING_INITS = ("pissa", "olora")  # these initialisations subtract the initial adapter from the base weights
# These subtract from them too, but something that no load can compute again: a random SVD, or one of the first data.
_UNREPEATABLE_INITS = ("pissa_niter", "corda", "astra", "lora_ga")
# Without a device, PEFT would take every rank's weights through cuda:0.
_LOAD_OPTIONS: dict[str, Any] = {"is_trainable": True, "torch_device": "cpu", "strict_adapter_check": "error"}


@dataclass
class LoadedAdapter:
    """A model with a saved adapter on it.

    Args:
        network: The model and the adapter.
        untrained: Saved tensors that will not train, by key: whole embeddings, and anything in a tower.
        initial: If loading has taken the initial adapter out of the base weights, that adapter, by parameter name.
    """

    network: PeftModel
    untrained: dict[str, Tensor]
    initial: dict[str, Tensor]


def load_adapter(model: PreTrainedModel, folder: str) -> LoadedAdapter:
    """Put the adapter in `folder` on `model`, ready to train further."""
    with loading(folder):
        config, weights = _read_adapter(model, folder)
        if peft_task(model) not in ("CAUSAL_LM", config.task_type):
            weights = _fit_to_classifier(model, config, weights)
        config.task_type = peft_task(model)
        frozen_matrices = _fit_vocabulary(model, config, weights, folder)
        _require_token_rows(model, config, folder)
        towers = tuple(PEFT_PREFIX + prefix for prefix in tower_prefixes(model))
        untrained = {key: weight for key, weight in weights.items() if key in frozen_matrices or key.startswith(towers)}
        initial: dict[str, Tensor] = {}

        def before_weights_load(*_: Any) -> None:
            widen_trained_weights(model)
            if _initialisation(config).startswith(_SUBTRACTING_INITS):
                for name, weight in model.named_parameters(PEFT_PREFIX.rstrip(".")):
                    if is_lora_name(name):
                        initial[name] = weight.detach().clone()

        with _as_folder(weights, folder) as path, model.register_load_state_dict_pre_hook(before_weights_load):
            network = PeftModel.from_pretrained(model, path, config=config, **_LOAD_OPTIONS)
    return LoadedAdapter(network, untrained, initial)


def load_second_adapter(network: PeftModel, folder: str, name: str) -> None:
    """Add the adapter in `folder`, under `name`, to a model that has one already."""
    with loading(folder):
        config, weights = _read_adapter(network.get_base_model(), folder)
        config.inference_mode = False
        network.add_adapter(name, config)
        with _as_folder(weights, folder) as path:
            network.load_adapter(path, name, **_LOAD_OPTIONS)


def saved_vocabulary_size(folder: str) -> int | None:
    """Return the number of rows in the embedding or the output layer that an adapter brings, if it brings one."""
    for key, weight in load_peft_weights(folder, "cpu").items():
        if is_vocabulary_matrix_key(key):
            return len(weight)
    return None


def _read_adapter(model: Any, folder: str) -> tuple[Any, dict[str, Tensor]]:
    """Return an adapter's configuration and weights, under the module names that this model has."""
    config = PeftConfig.from_pretrained(folder)
    _require_supported(model, config, folder)
    saved = load_peft_weights(folder, "cpu")
    rename = rename_for(model)
    weights = {rename(key): weight for key, weight in saved.items()}
    if weights.keys() != saved.keys() and isinstance(config, LoraConfig):
        rename_adapter_config(config, saved, rename)
    return config, _without_duplicates(model, weights)


def _without_duplicates(model: PreTrainedModel, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return an adapter's weights without the tensors that are stored twice.

    When PEFT saves the embeddings it writes some tensors under two keys, and loads only one of them.
    """
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    is_tied = head is None or head.weight is embedding.weight
    loaded_as = duplicate_keys(list(weights), module_name(model, embedding) if is_tied else None)
    duplicates = set()
    for key, loaded_key in loaded_as.items():
        if key in weights and loaded_key in weights and weights[key].equal(weights[loaded_key]):
            duplicates.add(key)
    return {key: weight for key, weight in weights.items() if key not in duplicates}


@contextmanager
def _as_folder(weights: dict[str, Tensor], saved_folder: str) -> Iterator[str]:
    """Yield a folder from which PEFT can load `weights`: the saved one, or if the keys have changed, a temporary one.

    PEFT's loader takes no dictionary, and only that loader minds a device map.
    """
    with TemporaryDirectory() as temporary_folder, reading_sharded_rows():
        unchanged = weights.keys() == load_peft_weights(saved_folder, "cpu").keys()
        if not unchanged:
            copies = {key: weight.clone() for key, weight in weights.items()}
            save_file(copies, f"{temporary_folder}/{ADAPTER_WEIGHTS_FILE}")
        try:
            yield saved_folder if unchanged else temporary_folder
        except KeyError as error:  # PEFT looks up the keys of whole modules and of token rows
            raise damaged_weights_error(saved_folder, f": {error.args[0]} is missing") from error


def _require_supported(model: PreTrainedModel, config: Any, folder: str) -> None:
    """Refuse an adapter that would not compute here what it computed where it was trained."""
    # The backbone calls the model inside PEFT's wrapper, so whatever the wrapper itself adds would be lost.
    if config.is_prompt_learning or config.is_adaption_prompt:
        raise InputError(
            f"{folder} is a {config.peft_type.value} adapter, which glassfit cannot run. Name a LoRA adapter."
        )
    for option in ("alora_invocation_tokens", "layer_replication"):
        if getattr(config, option, None):
            raise InputError(f"{folder} uses {option}, which glassfit cannot run. Name an adapter without it.")
    initialisation = _initialisation(config)
    if initialisation.startswith(_UNREPEATABLE_INITS):
        raise InputError(
            f"{folder} began with {initialisation}, whose change to the base weights cannot be redone. Convert it to "
            "plain LoRA where it was trained: save_pretrained(path_initial_model_for_weight_conversion=...)."
        )
    if initialisation.startswith(_SUBTRACTING_INITS) and getattr(model, "is_loaded_in_4bit", False):
        raise InputError(
            f"{folder} began with {initialisation}, which changes the base weights, and QLoRA's are packed. "
            f"Pass {setting('model.tuning', 'lora')}, or merge it {merge_advice()}."
        )
    # An offloaded weight is fetched when its module is called, and these layers read it without a call.
    reads_weights = getattr(config, "target_parameters", None) or getattr(config, "trainable_token_indices", None)
    if reads_weights and any(weight.is_meta for weight in model.parameters()):
        raise InputError(
            f"{folder} adapts experts or token rows, which cannot be offloaded by {setting('model.device_map')}. "
            f"Merge it {merge_advice()}."
        )


def _initialisation(config: Any) -> str:
    return str(getattr(config, "init_lora_weights", "")).lower()


def _require_token_rows(model: PreTrainedModel, config: Any, folder: str) -> None:
    """Refuse an adapter that trains a token for which the model has no embedding row."""
    tokens = getattr(config, "trainable_token_indices", None) or []
    if isinstance(tokens, dict):  # by layer
        tokens = list(chain.from_iterable(tokens.values()))
    row_count = model.get_input_embeddings().num_embeddings
    if tokens and max(tokens) >= row_count:
        raise InputError(
            f"{folder} trains the added token {max(tokens)}, but was saved without its embeddings, and the base model "
            f"has {row_count} rows. Save it again with save_embedding_layers=True."
        )


def _fit_to_classifier(model: Any, config: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Fit a language model's adapter to a sequence classifier, whose `score` takes the place of the output layer.

    This changes `config`, and returns the weights to load.
    """
    tokens = getattr(config, "trainable_token_indices", None)
    if isinstance(tokens, dict):
        config.trainable_token_indices = {name: ids for name, ids in tokens.items() if not _OUTPUT_LAYER.search(name)}
    config.modules_to_save = [name for name in config.modules_to_save or () if not _OUTPUT_LAYER.search(name)]
    kept = {key: weight for key, weight in weights.items() if not _OUTPUT_LAYER.search(key)}
    return kept | {f"{PEFT_PREFIX}score.weight": gather_weight(model.score.weight).cpu()}


def _fit_vocabulary(model: PreTrainedModel, config: Any, weights: dict[str, Tensor], folder: str) -> set[str]:
    """Resize the embeddings to the adapter's, if it has added tokens. Return the keys of its frozen, whole matrices."""
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    key_by_layer = {}
    for layer in filter(None, (embedding, head)):
        candidates = saved_weight_keys(module_name(model, layer))
        key_by_layer[layer] = next((key for key in candidates if key in weights), None)
    keys = [key for key in key_by_layer.values() if key]
    if keys and len(weights[keys[0]]) != embedding.num_embeddings:
        is_tied = head is None or head.weight is embedding.weight
        if len(keys) < len(key_by_layer) and not (is_tied and key_by_layer[embedding]):
            raise InputError(
                f"{folder} has added tokens, but only one of the embedding and the output layer. "
                "Save it again with save_embedding_layers=True."
            )
        model.resize_token_embeddings(len(weights[keys[0]]), mean_resizing=False)
    trained_suffixes = tuple(f"{name}.weight" for name in config.modules_to_save or ())
    return {key for key in keys if not key.endswith(trained_suffixes)}
