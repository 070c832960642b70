"""The policy, its value head and its frozen reference, as a module that loads and exports them."""

import re
from typing import Any

import torch
from torch import Tensor, nn

from datamodules.batching import Share
from datamodules.errors import InputError, setting
from datamodules.text.batches import PromptBatch, TextBatch
from modules.backbone.head import read_out
from modules.backbone.peft_internals import unwrapped_head
from modules.backbone.replies import Reply, write_replies
from modules.training.tuner import Optimizer, Tuner

_NOISE = re.compile("dropout|pdrop|layerdrop|jitter")


class Policy(Tuner):
    """A language model with a value head, and a frozen reference: the model as it was loaded.

    Only under full tuning is the reference a second copy of the weights.

    Args:
        temperature: Divides the logits of the policy and of the reference, in sampling and in training.
        optimizer: Muon takes adapters only. Its learning rate is on AdamW's scale.
        thinking: Whether a reasoning model's replies may begin with a thought. By default as it was trained here.
    """

    def __init__(
        self, temperature: float = 1.0, optimizer: Optimizer = "adamw", thinking: bool | None = None, **kwargs: Any
    ) -> None:
        super().__init__(optimizer=optimizer, lora_dropout=None, **kwargs)
        self.chat.template.thinking = thinking
        self.hparams.pop("lora_dropout", None)  # it is no argument of this module
        if not temperature > 0:
            raise InputError(f"{setting('model.temperature')} must be above 0, not {temperature}.")
        self.temperature = temperature

    def load_backbone(self, dtype: torch.dtype) -> None:
        super().load_backbone(dtype)
        self.keep_reference(dtype)
        head = self.backbone.model.get_output_embeddings()
        width = unwrapped_head(head).in_features
        self.value_head = nn.Linear(width, 1, bias=False, dtype=torch.promote_types(dtype, torch.float32))
        nn.init.zeros_(self.value_head.weight)
        _remove_dropout(self)

    def forward(self, batch: TextBatch) -> tuple[Tensor, Tensor]:
        """Return each target's log-probability, and the value of the text before it, both [tokens], from one pass."""
        log_probs, states = self.backbone.log_probs_and_states(batch.rows, batch.targets, self.temperature)
        # Models differ a hundredfold in the size of their final states, and the head shares the policy's learning rate.
        values = read_out(self.value_head, nn.functional.layer_norm(states, states.shape[1:]))
        return log_probs, values[batch.targets.index].to(log_probs)

    def predict_step(self, share: Share[PromptBatch]) -> list[Reply]:
        return write_replies(self.backbone, self.chat, share)


def _remove_dropout(module: nn.Module) -> None:
    """Turn off all dropout, which would move the first ratio off 1.

    Eval mode will not do, since ZeRO-3 and chunked logits also go by that.
    """
    for submodule in module.modules():
        if isinstance(submodule, nn.Dropout):
            submodule.p = 0.0
        for holder in (submodule, getattr(submodule, "config", submodule)):
            settings = vars(holder).items()
            for name in [name for name, value in settings if isinstance(value, float) and _NOISE.search(name)]:
                setattr(holder, name, 0.0)
