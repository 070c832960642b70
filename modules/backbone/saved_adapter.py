"""Loading a saved PEFT adapter, whoever trained it and in whichever class. No key of it is ignored."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from tempfile import TemporaryDirectory
from typing import Any

from peft import LoraConfig, PeftConfig, PeftModel
from peft.utils import SAFETENSORS_WEIGHTS_NAME, load_peft_weights
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel

from datamodules import InputError
from modules.backbone.end_tokens import reading_sharded_rows
from modules.backbone.loading import loading, unfit
from modules.backbone.lora import peft_task
from modules.backbone.master_weights import widen_trained_weights
from modules.backbone.names import PEFT_PREFIX, module_name, rename_adapter_config, rename_for
from modules.backbone.towers import tower_prefixes
from modules.ranks import gather_weight

_OUTPUT_LAYER = re.compile(r"(^|\.)(lm_head|embed_out)(\.|$)")
_TAKES_FROM_BASE = ("pissa", "olora")  # these initialisations subtract the initial adapter from the base weights
# These subtract from them too, but something that no load can compute again: a random SVD, or one of the first data.
_UNREPEATABLE = ("pissa_niter", "corda", "astra", "lora_ga")
_CONVERT = (
    "Convert it to plain LoRA where it was trained: save_pretrained(path_initial_model_for_weight_conversion=...)."
)
# Without a device, PEFT would take every rank's weights through cuda:0.
_LOADING: dict[str, Any] = {"is_trainable": True, "torch_device": "cpu", "strict_adapter_check": "error"}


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
    """Put the adapter on `model`, to train further."""
    with loading(folder):
        config, weights = _read_for(model, folder)
        if peft_task(model) not in ("CAUSAL_LM", config.task_type):
            weights = _under_a_new_head(model, config, weights)
        config.task_type = peft_task(model)
        whole_matrices = _fit_vocabulary(model, config, weights, folder)
        _require_token_rows(model, config, folder)
        towers = tuple(PEFT_PREFIX + prefix for prefix in tower_prefixes(model))
        untrained = {key: weight for key, weight in weights.items() if key in whole_matrices or key.startswith(towers)}
        initial: dict[str, Tensor] = {}

        def before_weights_load(*_: Any) -> None:
            widen_trained_weights(model)
            if _initialisation(config).startswith(_TAKES_FROM_BASE):
                own = model.named_parameters(PEFT_PREFIX.rstrip("."))
                initial.update({name: weight.detach().clone() for name, weight in own if ".lora_" in name})

        with _as_folder(weights, folder) as path, model.register_load_state_dict_pre_hook(before_weights_load):
            network = PeftModel.from_pretrained(model, path, config=config, **_LOADING)
    return LoadedAdapter(network, untrained, initial)


def load_second_adapter(network: PeftModel, folder: str, name: str) -> None:
    with loading(folder):
        config, weights = _read_for(network.get_base_model(), folder)
        config.inference_mode = False
        network.add_adapter(name, config)
        with _as_folder(weights, folder) as path:
            network.load_adapter(path, name, **_LOADING)


def _read_for(model: Any, folder: str) -> tuple[Any, dict[str, Tensor]]:
    """An adapter's configuration and weights, under the names that this model has."""
    config = PeftConfig.from_pretrained(folder)
    _require_supported(model, config, folder)
    saved = load_peft_weights(folder, "cpu")
    rename = rename_for(model)
    weights = {rename(key): weight for key, weight in saved.items()}
    if weights.keys() != saved.keys() and isinstance(config, LoraConfig):
        rename_adapter_config(config, saved, rename)
    return config, _without_duplicates(model, weights)


def _without_duplicates(model: PreTrainedModel, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """With the embeddings, PEFT saves some tensors a second time, under keys that it does not load."""
    twins = {key: key.replace(".modules_to_save.", ".") for key in weights if ".modules_to_save." in key}
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if head is None or head.weight is embedding.weight:
        rows = "token_adapter.trainable_tokens_delta"
        twins[f"{PEFT_PREFIX}lm_head.{rows}"] = f"{PEFT_PREFIX}{module_name(model, embedding)}.{rows}"
    duplicates = {
        key for key, twin in twins.items() if {key, twin} <= weights.keys() and weights[key].equal(weights[twin])
    }
    return {key: weight for key, weight in weights.items() if key not in duplicates}


@contextmanager
def _as_folder(weights: dict[str, Tensor], origin: str) -> Iterator[str]:
    """For PEFT to load these weights from. It takes no dictionary, and only its own loader minds a device map."""
    with TemporaryDirectory() as path, reading_sharded_rows():
        unchanged = weights.keys() == load_peft_weights(origin, "cpu").keys()
        if not unchanged:
            save_file({key: weight.clone() for key, weight in weights.items()}, f"{path}/{SAFETENSORS_WEIGHTS_NAME}")
        try:
            yield origin if unchanged else path
        except KeyError as error:  # PEFT looks up the keys of whole modules and of token rows
            raise unfit(origin, f": {error.args[0]} is missing") from error


def saved_vocabulary_size(folder: str) -> int | None:
    """The rows of the embedding or the output layer that an adapter brings, if it brings one."""
    layers = "embed_tokens|embed_in|wte|word_embeddings|lm_head|embed_out"
    whole = re.compile(rf"\.({layers})(\.token_adapter)?(\.base_layer)?\.weight")
    return next((len(weight) for key, weight in load_peft_weights(folder, "cpu").items() if whole.search(key)), None)


def _require_supported(model: PreTrainedModel, config: Any, folder: str) -> None:
    """The backbone calls the model inside PEFT's wrapper, so whatever the wrapper itself adds would be lost."""
    if config.is_prompt_learning or config.is_adaption_prompt:
        raise InputError(
            f"{folder} is a {config.peft_type.value} adapter, which glassfit cannot run. Name a LoRA adapter."
        )
    for option in ("alora_invocation_tokens", "layer_replication"):
        if getattr(config, option, None):
            raise InputError(f"{folder} uses {option}, which glassfit cannot run. Name an adapter without it.")
    start = _initialisation(config)
    if start.startswith(_UNREPEATABLE):
        raise InputError(f"{folder} began with {start}, whose change to the base weights cannot be redone. {_CONVERT}")
    if start.startswith(_TAKES_FROM_BASE) and getattr(model, "is_loaded_in_4bit", False):
        raise InputError(
            f"{folder} began with {start}, which changes the base weights, and QLoRA's are packed. "
            "Pass --model.tuning lora, or merge it with `export --merge true` and name the result."
        )
    # An offloaded weight is fetched when its module is called, and these layers read it without a call.
    reads_weights = getattr(config, "target_parameters", None) or getattr(config, "trainable_token_indices", None)
    if reads_weights and any(weight.is_meta for weight in model.parameters()):
        raise InputError(
            f"{folder} adapts experts or token rows, which cannot be offloaded by --model.device_map. "
            "Merge it with `export --merge true`, and name the result."
        )


def _initialisation(config: Any) -> str:
    return str(getattr(config, "init_lora_weights", "")).lower()


def _require_token_rows(model: PreTrainedModel, config: Any, folder: str) -> None:
    indices = getattr(config, "trainable_token_indices", None) or []
    tokens = [token for ids in indices.values() for token in ids] if isinstance(indices, dict) else indices
    rows = model.get_input_embeddings().num_embeddings
    if tokens and max(tokens) >= rows:
        raise InputError(
            f"{folder} trains the added token {max(tokens)}, but was saved without its embeddings, and the base model "
            f"has {rows} rows. Save it again with save_embedding_layers=True."
        )


def _under_a_new_head(model: Any, config: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """A language model's adapter in a sequence classifier, whose `score` takes the place of the output layer."""
    if isinstance(tokens := getattr(config, "trainable_token_indices", None), dict):
        config.trainable_token_indices = {name: ids for name, ids in tokens.items() if not _OUTPUT_LAYER.search(name)}
    config.modules_to_save = [name for name in config.modules_to_save or () if not _OUTPUT_LAYER.search(name)]
    kept = {key: weight for key, weight in weights.items() if not _OUTPUT_LAYER.search(key)}
    return kept | {f"{PEFT_PREFIX}score.weight": gather_weight(model.score.weight).cpu()}


def _fit_vocabulary(model: PreTrainedModel, config: Any, weights: dict[str, Tensor], folder: str) -> set[str]:
    """Resize the embeddings to the adapter's, which has added tokens. Returns the keys of frozen, whole matrices."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    saved_as = {}
    for layer in filter(None, (embedding, head)):
        name = PEFT_PREFIX + module_name(model, layer)
        forms = (f"{name}.weight", f"{name}.base_layer.weight", f"{name}.token_adapter.base_layer.weight")
        saved_as[layer] = next((key for key in forms if key in weights), None)
    keys = [key for key in saved_as.values() if key]
    if keys and len(weights[keys[0]]) != embedding.num_embeddings:
        tied = head is None or head.weight is embedding.weight
        if len(keys) < len(saved_as) and not (tied and saved_as[embedding]):
            raise InputError(
                f"{folder} has added tokens, but only one of the embedding and the output layer. "
                "Save it again with save_embedding_layers=True."
            )
        model.resize_token_embeddings(len(weights[keys[0]]), mean_resizing=False)
    trained_whole = tuple(f"{name}.weight" for name in config.modules_to_save or ())
    return {key for key in keys if not key.endswith(trained_whole)}
