"""Folders that plain `peft` or `transformers` loads."""

from pathlib import Path

import torch
from peft import PeftModel
from torch import Tensor
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from modules.backbone.backbone import FROZEN, Backbone
from modules.backbone.export_settings import remove_home_from_configs, write_settings
from modules.backbone.lora import load_adapter
from modules.backbone.source import ModelSource
from modules.backbone.towers import tower_parameters


def save_export(backbone: Backbone, source: ModelSource, trained: dict[str, Tensor], folder: Path) -> None:
    """Write an adapter or a whole model, its tokenizer, and the `base` entry of glassfit.json."""
    if not isinstance(backbone.network, PeftModel) and tower_parameters(backbone.model):
        trained = source.load_base(backbone.model.dtype).state_dict() | trained
    if isinstance(backbone.network, PeftModel):
        for config in backbone.network.peft_config.values():
            config.base_model_name_or_path, config.revision = source.base, source.revision
    save_network(backbone.network, trained, folder)
    source.chat.tokenizer.save_pretrained(folder)
    remove_home_from_configs(folder)
    write_settings(folder, {"base": source.describe_base(folder)})


def save_network(network: PeftModel | PreTrainedModel, trained: dict[str, Tensor], folder: Path) -> None:
    """Write `trained` in the network's form. Its own parameters, which may be sharded, are not read."""
    if isinstance(network, PeftModel):
        adapters = [name for name in network.peft_config if name != FROZEN]
        network.save_pretrained(
            str(folder), selected_adapters=adapters, state_dict=trained, save_embedding_layers=False
        )
        (folder / "README.md").unlink(missing_ok=True)  # PEFT's model card, with every field blank
        return
    state = network.state_dict()
    buffers = {name: buffer for name, buffer in network.named_buffers() if name in state}
    weights = {name: weight.to(state[name].dtype) for name, weight in trained.items()}
    network.save_pretrained(folder, state_dict=weights | buffers)


def load_merged(source: ModelSource) -> PreTrainedModel:
    """In float32, with any adapter added into the weights that it was trained on: for QLoRA, the quantised ones."""
    base = source.load_base(torch.float32)
    if not source.adapter:
        return base
    if source.settings.get("tuning") == "qlora":
        _take_quantised_weights(base, source.load_base(torch.float32, quantised=True))
    return load_adapter(base, source.adapter).merge_and_unload()


def merge_export(source: ModelSource, folder: Path, dtype: torch.dtype) -> None:
    load_merged(source).to(dtype).save_pretrained(folder)
    source.chat.tokenizer.save_pretrained(folder)
    remove_home_from_configs(folder)
    write_settings(folder, source.settings | {"base": source.describe_base(folder)})


@torch.no_grad()
def _take_quantised_weights(model: PreTrainedModel, quantised: PreTrainedModel) -> None:
    """One matrix at a time, since `quantised` is on the GPU if there is one."""
    from bitsandbytes.functional import dequantize_4bit

    for name, packed in quantised.named_parameters():
        if state := getattr(packed, "quant_state", None):
            weight, owner = dequantize_4bit(packed.data, state), model.get_submodule(name.rpartition(".")[0])
            model.get_parameter(name).copy_(weight.T if isinstance(owner, Conv1D) else weight)
