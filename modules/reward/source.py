"""A causal LM as its own Hugging Face sequence classifier, with one label."""

from typing import Any

import torch
from peft.utils import load_peft_weights
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.modeling_layers import GenericForSequenceClassification

from datamodules import InputError
from datamodules.errors import setting
from modules.backbone import ModelSource
from modules.backbone.loading import load_whole
from modules.backbone.names import PEFT_PREFIX
from modules.ranks import gather_weight


class ScorerSource(ModelSource):
    """Where a reward model comes from: a language model that gets a new head, or a classifier that has one."""

    reads_rewards = True

    def __init__(self, name: str, trust_remote_code: bool = False, revision: str | None = None) -> None:
        super().__init__(name, trust_remote_code, revision)
        self.classifier_class = _classifier_class(self.config)
        self.has_head = any(
            architecture.endswith("ForSequenceClassification") for architecture in self.config.architectures or ()
        )
        if self.has_head and self.config.num_labels != 1:
            raise InputError(f"{name} has {self.config.num_labels} labels. Name a language model or a reward model.")
        if self.adapter and self.is_reward_model:
            head = load_peft_weights(self.adapter, "cpu").get(f"{PEFT_PREFIX}score.weight")
            if head is not None and len(head) != 1:
                raise InputError(
                    f"{name} has {len(head)} labels, and a reward model has one. For PPO's {setting('model.reward')}, "
                    "merge it "
                    "with PEFT's merge_and_unload, and name the result."
                )

    def load_weights(self, *, with_towers: bool = False, **options: Any) -> PreTrainedModel:
        """Load the model with a reward head.

        A new head starts at zero, on any number of ranks, so that no reply is preferred.
        """
        kind = self.classifier_class
        expected = {"missing": [r"^score\."], "unexpected": [r"^(lm_head|embed_out)\."]}
        quiet = {f"_keys_to_ignore_on_load_{how}": keys for how, keys in expected.items()}
        kind = type(kind.__name__, (kind,), {"__module__": kind.__module__, **quiet})
        model: Any = load_whole(kind, self.base, num_labels=1, **options)
        if not isinstance(getattr(model, "score", None), nn.Linear):
            raise InputError(f"{self.name} is not a decoder. Name a causal language model.")
        weight = gather_weight(model.score.weight)  # PEFT copies the head, which it cannot do to a shard
        model.score = nn.Linear(weight.shape[1], 1, bias=False, device="meta")
        weight = weight.to(torch.promote_types(weight.dtype, torch.float32))  # PEFT widens only its own weights
        model.score.weight = nn.Parameter(weight if self.has_head else torch.zeros_like(weight))
        return model


def _classifier_class(config: PreTrainedConfig) -> Any:
    """Return transformers' sequence classifier for a family, or for one without, such as LFM2, make it as transformers
    would.
    """
    if type(config) in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        return MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)]
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise InputError(f"transformers has no sequence classifier for {config.model_type} models.")
    causal_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    family = next(kind for kind in causal_class.__mro__ if "PreTrainedModel" in kind.__name__)
    name = family.__name__.replace("PreTrainedModel", "ForSequenceClassification")
    attributes = {"__module__": family.__module__, "config_class": type(config)}
    return type(name, (GenericForSequenceClassification, family), attributes)
