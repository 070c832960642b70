"""Folders that plain `peft` or `transformers` loads, in the class that the base model was published in."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftConfig, PeftModel
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from modules.backbone.backbone import SECOND, TRAINED, Backbone
from modules.backbone.export_settings import remove_home_from_configs, write_settings
from modules.backbone.names import rename_adapter_config, rename_for
from modules.backbone.peft_internals import ADAPTER_WEIGHTS_FILE
from modules.backbone.saved_adapter import load_adapter
from modules.backbone.source import ModelSource
from modules.backbone.towers import tower_parameters

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")


def save_export(backbone: Backbone, source: ModelSource, trained: dict[str, Tensor], folder: Path) -> None:
    """Write an adapter or a whole model, its tokenizer, and the `base` entry of glassfit.json.

    The weights are `trained`. The backbone's own, which may be sharded, are not read.
    """
    if isinstance(backbone.network, PeftModel):
        _save_adapters(backbone, source, trained, folder)
    else:
        _save_whole(backbone.model, source, trained, folder)
    _save_beside_weights(backbone.model, source, folder)


def load_merged(source: ModelSource, *, with_towers: bool = False) -> PreTrainedModel:
    """Load a model in float32, with any adapter added into the weights that it was trained on.

    For QLoRA, those are the quantised ones.
    """
    base = load_unadapted(source, with_towers=with_towers)
    if not source.adapter:
        return base
    network = load_adapter(base, source.adapter).network
    with _untied(base):
        return network.merge_and_unload()


def load_unadapted(source: ModelSource, *, with_towers: bool = False) -> PreTrainedModel:
    """Load a model in float32, or for an adapter the weights that it was trained on."""
    base = source.load_base(torch.float32, with_towers=with_towers)
    if source.adapter and source.settings.get("tuning") == "qlora":
        _take_quantised_weights(base, source.load_base(torch.float32, quantised=True, with_towers=with_towers))
    return base


@contextmanager
def _untied(model: Any) -> Iterator[None]:
    """Give a tied output layer its own weight, or what is merged into it or the embedding would land in both.

    They are tied again if they are still equal afterwards.
    """
    embedding_weights = set(model.get_input_embeddings().parameters())
    in_head = (model.get_output_embeddings() or nn.Identity()).modules()
    tied = [layer for layer in in_head if isinstance(layer, nn.Linear) and layer.weight in embedding_weights]
    if not tied:
        yield
        return
    for layer in tied:
        layer.weight = nn.Parameter(layer.weight.detach().clone(), layer.weight.requires_grad)
    configs = (model.config, model.config.get_text_config())
    for config in configs:
        config.tie_word_embeddings = False
    yield
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    head.out_features, head.in_features = head.weight.shape  # PEFT swaps them in its tied copy
    if head.weight.equal(embedding.weight):
        head.weight = embedding.weight
        for config in configs:
            config.tie_word_embeddings = True


def merge_export(source: ModelSource, folder: Path, dtype: torch.dtype) -> None:
    """Write an adapter's base model to `folder`, with the adapter added into its weights."""
    model = load_merged(source, with_towers=True).to(dtype)
    model.save_pretrained(folder)
    _copy_processor(model, source, folder)
    write_settings(folder, source.settings)
    _save_beside_weights(model, source, folder)


def _save_adapters(backbone: Backbone, source: ModelSource, trained: dict[str, Tensor], folder: Path) -> None:
    network: Any = backbone.network
    adapters = [name for name in (TRAINED, SECOND) if name in network.peft_config]
    for name in adapters:
        config = network.peft_config[name]
        config.base_model_name_or_path = source.base
        config.revision = source.revision
    frozen = {name: torch.empty(0) for name in network.state_dict() if f".{TRAINED}" in name}  # PEFT wants each key
    network.save_pretrained(
        str(folder),
        selected_adapters=adapters,
        state_dict=_with_aliases(network, frozen, trained),
        save_embedding_layers=False,
    )
    (folder / "README.md").unlink(missing_ok=True)  # PEFT's model card, with every field blank
    if backbone.untrained_tensors:
        _write_adapter_weights(folder, load_file(folder / ADAPTER_WEIGHTS_FILE) | backbone.untrained_tensors)
    if source.drops_towers and backbone.model.can_generate():
        for name in adapters:
            _rename_as_published(folder if name == TRAINED else folder / name, source.empty_model(with_towers=True))


def _with_aliases(network: PeftModel, placeholders: dict[str, Tensor], trained: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the trained weights under all their names, since `trained` has a tied weight under its first name only."""
    first_names = {weight: name for name, weight in network.named_parameters()}
    names = {name: first_names[weight] for name, weight in network.named_parameters(remove_duplicate=False)}
    return placeholders | {name: trained[first] for name, first in names.items() if first in trained}


def _rename_as_published(folder: Path, published: PreTrainedModel) -> None:
    """Give an adapter the names of the class with towers, which is the one that vLLM serves too."""
    rename = rename_for(published)
    weights = load_file(folder / ADAPTER_WEIGHTS_FILE)
    _write_adapter_weights(folder, {rename(key): weight for key, weight in weights.items()})
    config = PeftConfig.from_pretrained(str(folder))
    if isinstance(config, LoraConfig):
        rename_adapter_config(config, weights, rename)
    config.task_type = None  # so that AutoPeftModelForCausalLM takes the class from `auto_mapping`
    kind = type(published)
    config.save_pretrained(
        str(folder), auto_mapping_dict={"base_model_class": kind.__name__, "parent_library": kind.__module__}
    )


def _write_adapter_weights(folder: Path, weights: dict[str, Tensor]) -> None:
    copies = {key: weight.clone() for key, weight in weights.items()}  # they may be mapped from the file itself
    save_file(copies, folder / ADAPTER_WEIGHTS_FILE, {"format": "pt"})


def _save_whole(model: PreTrainedModel, source: ModelSource, trained: dict[str, Tensor], folder: Path) -> None:
    if source.drops_towers or tower_parameters(model):  # the towers come from the base model's files
        model = source.load_base(model.dtype, with_towers=True)
        rename = rename_for(model)
        for name, weight in trained.items():
            model.get_parameter(rename(name)).data.copy_(weight)
        model.save_pretrained(folder)
        _copy_processor(model, source, folder)
        return
    state = model.state_dict()
    buffers = {name: buffer for name, buffer in model.named_buffers() if name in state}
    weights = {name: weight.to(state[name].dtype) for name, weight in trained.items()}
    model.save_pretrained(folder, state_dict=weights | buffers)


def _copy_processor(model: PreTrainedModel, source: ModelSource, folder: Path) -> None:
    for filename in _PROCESSOR_FILES if tower_parameters(model) else ():
        if path := source.repository.find(filename):
            shutil.copyfile(path, folder / filename)


def _save_beside_weights(model: Any, source: ModelSource, folder: Path) -> None:
    source.chat.template.save(folder)
    if model.can_generate():  # a base model's own settings do not stop at the token with which its template ends a turn
        generation = deepcopy(model.generation_config)
        ends = generation.eos_token_id
        ends = [] if ends is None else [ends] if isinstance(ends, int) else list(ends)
        generation.eos_token_id = ends + sorted(source.chat.stop_ids.difference(ends))
        generation._from_model_config = False  # or transformers may take the model's configuration for the newer
        generation.to_json_file(folder / "generation_config.json")
    remove_home_from_configs(folder)
    write_settings(folder, {"base": source.describe_base(folder)})


@torch.no_grad()
def _take_quantised_weights(model: PreTrainedModel, quantised: PreTrainedModel) -> None:
    """Copy the dequantised weights into `model` one matrix at a time, since `quantised` may be on a GPU."""
    from bitsandbytes.functional import dequantize_4bit

    towers = tower_parameters(quantised)
    for name, packed in quantised.named_parameters():
        if packed not in towers and (state := getattr(packed, "quant_state", None)):
            weight = dequantize_4bit(packed.data, state)
            owner = model.get_submodule(name.rpartition(".")[0])
            model.get_parameter(name).copy_(weight.T if isinstance(owner, Conv1D) else weight)
