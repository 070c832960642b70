"""The policy, its value head and its frozen reference, as a module that loads and exports them."""

import re
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from datamodules import InputError
from datamodules.text.batches import TextBatch
from modules.backbone import Backbone
from modules.backbone.head import read_out
from modules.sft import SFT

_NOISE = re.compile("dropout|pdrop|layerdrop|jitter")


class Policy(SFT):
    """The reference is the model as it was loaded. Only under full tuning is it a second copy of the weights.

    Args:
        temperature: Divides the logits of the policy and of the reference, in sampling and in training.
    """

    learns_to_end = False  # it cannot learn a token that it never samples

    def __init__(self, temperature: float = 1.0, **kwargs: Any) -> None:
        super().__init__(lora_dropout=None, **kwargs)
        self.hparams.pop("lora_dropout", None)  # it is no argument of this module
        if not temperature > 0:
            raise InputError(f"--model.temperature must be above 0, not {temperature}.")
        self.temperature = temperature

    def load_backbone(self, dtype: torch.dtype) -> None:
        super().load_backbone(dtype)
        if self.tuning == "full":
            self.reference = Backbone(self.source.load_base(dtype).requires_grad_(False), None)
        elif self.source.adapter:
            self.backbone.freeze_adapter_copy()
        head = self.backbone.model.get_output_embeddings()
        width = getattr(head, "original_module", head).in_features  # PEFT's tied copy has its sizes swapped
        self.value_head = nn.Linear(width, 1, bias=False, dtype=torch.promote_types(dtype, torch.float32))
        nn.init.zeros_(self.value_head.weight)
        _remove_dropout(self)

    def forward(self, batch: TextBatch) -> tuple[Tensor, Tensor]:
        """[tokens] twice: each target's log-probability, and the value of the text before it, from one pass."""
        log_probs, states = self.backbone.log_probs_and_states(batch.rows, batch.targets, self.temperature)
        # Models differ a hundredfold in the size of their final states, and the head shares the policy's learning rate.
        values = read_out(self.value_head, nn.functional.layer_norm(states, states.shape[1:]))
        return log_probs, values[batch.targets.index].to(log_probs)

    def as_reference(self) -> tuple[Backbone, AbstractContextManager[None]]:
        """The backbone that is the reference, while the context holds."""
        if self.tuning == "full":
            return self.reference, nullcontext()
        return self.backbone, self.backbone.frozen_adapter() if self.source.adapter else self.backbone.adapter(False)


def _remove_dropout(module: nn.Module) -> None:
    """It would move the first ratio off 1. Eval mode will not do, since ZeRO-3 and chunked logits also go by that."""
    for each in module.modules():
        if isinstance(each, nn.Dropout):
            each.p = 0.0
        for holder in (each, getattr(each, "config", each)):
            settings = vars(holder).items()
            for name in [name for name, value in settings if isinstance(value, float) and _NOISE.search(name)]:
                setattr(holder, name, 0.0)
