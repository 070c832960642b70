"""LoRA adapters: new ones and saved ones."""

from dataclasses import dataclass
from typing import cast

from peft import LoraConfig, PeftConfig, PeftModel, get_peft_model
from peft.tuners import lora
from peft.utils import get_peft_model_state_dict, load_peft_weights, set_peft_model_state_dict
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from modules.backbone.lean import LeanLinear
from modules.backbone.loading import loading


@dataclass(frozen=True)
class LoRA:
    """An adapter on every linear map of blocks 0 to `last_layer`."""

    last_layer: int
    rank: int = 16
    alpha: float = 32
    dropout: float = 0.0
    targets: str = "all"
    end_tokens: frozenset[int] = frozenset()

    def config(self, model: PreTrainedModel, blocks: nn.ModuleList) -> LoraConfig:
        linear = {each for each in blocks[: self.last_layer + 1].modules() if isinstance(each, nn.Linear | Conv1D)}
        found = [name for name, module in model.named_modules() if module in linear and ".lora_" not in name]
        return LoraConfig(
            task_type=_task(model),
            r=self.rank,
            lora_alpha=self.alpha,  # type: ignore[arg-type]
            lora_dropout=self.dropout,
            target_modules=[name.removesuffix(".base_layer") for name in found],  # some may have an adapter already
            fan_in_fan_out=any(isinstance(module, Conv1D) for module in linear),
        )


def adapted_layers(model: nn.Module) -> list[lora.LoraLayer]:
    """The plain ones among them become lean."""
    layers = [module for module in model.modules() if isinstance(module, lora.LoraLayer)]
    for layer in layers:
        if type(layer) is lora.Linear and not any(layer.lora_bias.values()):  # a bias is scaled too
            layer.__class__ = LeanLinear
    return layers  # type: ignore[return-value]


def load_adapter(model: PreTrainedModel, folder: str) -> PeftModel:
    with loading(folder):
        config = PeftConfig.from_pretrained(folder)
        if _task(model) in ("CAUSAL_LM", config.task_type):
            return PeftModel.from_pretrained(
                model, folder, is_trainable=True, torch_device="cpu", strict_adapter_check="error"
            )
        config.task_type, config.inference_mode = _task(model), False  # a language model's adapter, under a new head
        network = cast(PeftModel, get_peft_model(model, config))
        new = get_peft_model_state_dict(network, save_embedding_layers=False)
        set_peft_model_state_dict(network, new | load_peft_weights(folder, "cpu"))
        return network


def _task(model: PreTrainedModel) -> str:
    return "CAUSAL_LM" if model.can_generate() else "SEQ_CLS"
