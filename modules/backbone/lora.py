"""The shape of a new LoRA adapter, and the preparation of any adapter's layers."""

from dataclasses import dataclass
from typing import Any

from peft import LoraConfig
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from datamodules.errors import InputError, setting
from modules.backbone.end_tokens import untrained_rows
from modules.backbone.kernels.lean import use_lean_layers
from modules.backbone.peft_internals import (
    expose_head_attributes,
    find_adapter_layers,
    gather_weights_with_their_readers,
    is_lora_name,
    unwrapped_name,
)
from modules.ranks import is_sharded, whole_shape


@dataclass(frozen=True)
class LoRA:
    """An adapter on every linear map of blocks 0 to `last_layer`. A mixture of experts' router stays frozen.

    Args:
        last_layer: The last block to adapt.
        rank: The rank of each update.
        alpha: Each update is scaled by alpha / rank.
        dropout: Dropout on the adapter's input.
        targets: `all`, or `linear` to leave out the experts and the end tokens.
        end_tokens: Tokens that end a reply. Those that pretraining never used have their embedding rows trained.
    """

    last_layer: int
    rank: int = 16
    alpha: float = 32
    dropout: float = 0.0
    targets: str = "all"
    end_tokens: frozenset[int] = frozenset()

    def config(self, model: PreTrainedModel, blocks: nn.ModuleList) -> LoraConfig:
        """Return PEFT's configuration of this adapter for `model`, with every target named in full."""
        in_blocks = set(blocks[: self.last_layer + 1].modules())
        modules = {
            unwrapped_name(name): module  # it may have an adapter already
            for name, module in model.named_modules()
            if module in in_blocks and not is_lora_name(name)
        }
        linear_layers = {name: module for name, module in modules.items() if isinstance(module, nn.Linear | Conv1D)}
        experts = _expert_weight_names(modules) if self.targets == "all" else []
        if experts and self.dropout:
            raise InputError(
                f"PEFT has no dropout for LoRA on experts. Drop {setting('model.lora_dropout')}, or leave the experts "
                f"frozen with {setting('model.lora_targets', 'linear')}."
            )
        return LoraConfig(
            task_type=peft_task(model),
            r=self.rank,
            lora_alpha=self.alpha,  # type: ignore[arg-type]
            lora_dropout=self.dropout,
            target_modules=list(linear_layers),
            target_parameters=experts or None,
            trainable_token_indices=untrained_rows(model, self.end_tokens) if self.targets == "all" else None,
            fan_in_fan_out=any(isinstance(module, Conv1D) for module in linear_layers.values()),
        )


def _expert_weight_names(modules: dict[str, nn.Module]) -> list[str]:
    """Return the names of the experts' stacked matrices, [experts, rows, columns], which belong to no `nn.Linear`."""
    names = []
    for module_name, module in modules.items():
        if module_name.endswith("experts"):
            for weight_name, weight in module.named_parameters(recurse=False):
                if len(whole_shape(weight)) == 3:
                    names.append(f"{module_name}.{weight_name}")
    return names


def prepare_adapter_layers(model: nn.Module) -> list[Any]:
    """Make the model's adapter layers ready to run, with our fast paths and under ZeRO-3, and return them."""
    layers = find_adapter_layers(model)
    use_lean_layers(layers)
    expose_head_attributes(layers)
    if is_sharded(next(model.parameters())):
        gather_weights_with_their_readers(layers)
    return layers


def peft_task(model: PreTrainedModel) -> str:
    """Return PEFT's task type for a language model or for a sequence classifier."""
    return "CAUSAL_LM" if model.can_generate() else "SEQ_CLS"
