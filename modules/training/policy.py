"""A language model that is tuned against a frozen reference, as in DPO, PPO and GRPO."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import nn

from datamodules.batching import Share
from datamodules.errors import InputError, setting
from datamodules.text.batches import PromptBatch
from modules.backbone.replies import Reply, write_replies
from modules.training.tuner import Optimizer, Tuner

_NOISE = re.compile("dropout|pdrop|layerdrop|jitter")


class Policy(Tuner):
    """A language model without dropout, and a frozen reference: the model as it was loaded.

    Args:
        optimizer: Muon takes adapters only. Its learning rate is on AdamW's scale.
        thinking: Whether a reasoning model's replies may begin with a thought. By default as it was trained here.
    """

    def __init__(self, optimizer: Optimizer = "adamw", thinking: bool | None = None, **kwargs: Any) -> None:
        super().__init__(optimizer=optimizer, lora_dropout=None, **kwargs)
        self.chat.template.thinking = thinking
        self.hparams.pop("lora_dropout", None)  # it is no argument of this module

    def load_backbone(self, dtype: torch.dtype) -> None:
        super().load_backbone(dtype)
        self.keep_reference(dtype)
        _remove_dropout(self)

    def check_checkpoint(self, checkpoint: dict[str, Any], resuming: bool = False) -> None:
        """Also refuse another adapter than the run began from, which would be another reference. It may have moved."""
        super().check_checkpoint(checkpoint, resuming)
        start = checkpoint["glassfit"]["name"]
        involves_adapter = self.source.adapter or start != checkpoint["glassfit"]["base"]
        has_moved = Path(start).is_absolute() and not Path(start).exists()
        if involves_adapter and not has_moved and Path(start).resolve() != Path(self.source.name).resolve():
            raise InputError(
                f"This run's reference is {start}, and {self.source.name} would take its place. "
                f"Leave out {setting('model.name')}."
            )

    def predict_step(self, share: Share[PromptBatch]) -> list[Reply]:
        return write_replies(self.backbone, self.chat, share)


def _remove_dropout(module: nn.Module) -> None:
    """Turn off all dropout, which would move the first probability ratio off 1.

    Eval mode will not do, since ZeRO-3 and chunked logits also go by that.
    """
    for submodule in module.modules():
        if isinstance(submodule, nn.Dropout):
            submodule.p = 0.0
        for holder in (submodule, getattr(submodule, "config", submodule)):
            settings = vars(holder).items()
            for name in [name for name, value in settings if isinstance(value, float) and _NOISE.search(name)]:
                setattr(holder, name, 0.0)
