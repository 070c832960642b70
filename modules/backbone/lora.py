"""A new LoRA adapter, and the layers through which any adapter acts."""

from dataclasses import dataclass
from typing import Any

from peft import LoraConfig
from peft.tuners import lora
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper, TrainableTokensWrapper
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from datamodules import InputError
from modules.backbone.end_tokens import LeanTokens, untrained_rows
from modules.backbone.kernels.lean import LeanLinear


@dataclass(frozen=True)
class LoRA:
    """An adapter on every linear map of blocks 0 to `last_layer`. A mixture of experts' router stays frozen.

    Args:
        targets: `linear` leaves out the experts and the end tokens.
        end_tokens: Those of them that pretraining never used have their embedding rows trained.
    """

    last_layer: int
    rank: int = 16
    alpha: float = 32
    dropout: float = 0.0
    targets: str = "all"
    end_tokens: frozenset[int] = frozenset()

    def config(self, model: PreTrainedModel, blocks: nn.ModuleList) -> LoraConfig:
        in_blocks = set(blocks[: self.last_layer + 1].modules())
        modules = {
            name.replace(".base_layer", ""): module  # some may have an adapter already
            for name, module in model.named_modules()
            if module in in_blocks and ".lora_" not in name
        }
        linear = {name: module for name, module in modules.items() if isinstance(module, nn.Linear | Conv1D)}
        beyond_linear = self.targets == "all"
        experts = [f"{name}.{weight}" for name, module in modules.items() for weight in expert_weights(name, module)]
        if experts and beyond_linear and self.dropout:
            raise InputError(
                "PEFT has no dropout for LoRA on experts. Drop --model.lora_dropout, or leave the experts frozen with "
                "--model.lora_targets linear."
            )
        return LoraConfig(
            task_type=peft_task(model),
            r=self.rank,
            lora_alpha=self.alpha,  # type: ignore[arg-type]
            lora_dropout=self.dropout,
            target_modules=list(linear),
            target_parameters=experts if experts and beyond_linear else None,
            trainable_token_indices=untrained_rows(model, self.end_tokens) if beyond_linear else None,
            fan_in_fan_out=any(isinstance(module, Conv1D) for module in linear.values()),
        )


def expert_weights(name: str, module: nn.Module) -> list[str]:
    """The names of a module's stacks of matrices, [experts, rows, columns]. They are no `nn.Linear`."""
    if not name.endswith("experts"):
        return []
    own = module.named_parameters(recurse=False)
    return [key for key, weight in own if len(getattr(weight, "ds_shape", weight.shape)) == 3]


def adapted_layers(model: nn.Module) -> list[Any]:
    """Every module that has a switch for adapters. PEFT's plain LoRA and token layers are given our cheaper passes."""
    layers: list[Any] = [
        each for each in model.modules() if isinstance(each, BaseTunerLayer | AuxiliaryTrainingWrapper)
    ]
    for layer in layers:
        if type(layer) is lora.Linear and not any(layer.lora_bias.values()):  # a bias is scaled too
            layer.__class__ = LeanLinear
        elif type(layer) is TrainableTokensLayer:
            layer.__class__ = LeanTokens
        elif isinstance(layer, TrainableTokensWrapper) and isinstance(head := layer.original_module, nn.Linear):
            vars(layer).update(in_features=head.in_features, out_features=head.out_features, bias=head.bias)
    if hasattr(next(model.parameters()), "ds_id"):
        _gather_with_their_readers(layers)
    return layers


def _gather_with_their_readers(layers: list[Any]) -> None:
    """ZeRO-3 gathers a module's weights when it is called. These layers read their children's without a call."""
    from deepspeed.runtime.zero import register_external_parameter
    from deepspeed.utils import set_z3_leaf_module

    for layer in layers:
        if isinstance(layer, lora.ParamWrapper):
            set_z3_leaf_module(layer, True)
        elif isinstance(layer, TrainableTokensLayer):  # a leaf needs an input with a gradient, and token ids have none
            bias = getattr(layer.base_layer, "bias", None)
            for weight in [*layer.trainable_tokens_delta.values(), *([] if bias is None else [bias])]:
                register_external_parameter(layer, weight)


def peft_task(model: PreTrainedModel) -> str:
    return "CAUSAL_LM" if model.can_generate() else "SEQ_CLS"
