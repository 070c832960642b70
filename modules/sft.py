"""Supervised fine-tuning."""

from typing import Any

import torch

from datamodules.batching import Share
from datamodules.errors import require_at_least
from datamodules.text.batches import PromptBatch, TextBatch
from modules.backbone.replies import Reply, write_replies
from modules.loss import Loss
from modules.training.anchor import Anchor
from modules.training.tuner import Optimizer, Tuner


class SFT(Tuner):
    """Cross-entropy on the tokens that the data marks.

    Args:
        optimizer: Muon takes adapters only. Its learning rate is on AdamW's scale.
        lr: The peak learning rate. By default 5e-4 for an adapter, and 2e-5 for full tuning.
        thinking: Whether a reasoning model's replies may begin with a thought. By default as it was trained here.
        anchor: The weight of the KL divergence from the model as it was loaded, on built-in neutral exchanges.
    """

    recipe = "sft"
    learns_to_end = True

    def __init__(
        self,
        optimizer: Optimizer = "adamw",
        lr: float | None = None,
        thinking: bool | None = None,
        anchor: float = 0.0,
        **kwargs: Any,
    ) -> None:
        default = 2e-5 if kwargs.get("tuning") == "full" else 5e-4
        super().__init__(optimizer=optimizer, lr=default if lr is None else lr, **kwargs)
        self.chat.template.thinking = thinking
        require_at_least(0, "model", anchor=anchor)
        self.anchor = Anchor(self.chat, anchor) if anchor else None

    def load_backbone(self, dtype: torch.dtype) -> None:
        super().load_backbone(dtype)
        if self.anchor:
            self.keep_reference(dtype)

    def loss(self, batch: TextBatch) -> Loss:
        log_probs = self.backbone.log_probs(batch.rows, batch.targets)
        count = len(log_probs)
        if not self.training:
            return Loss(-log_probs.sum(), count, by_example=-batch.targets.totals(log_probs.detach()))
        if not self.anchor:
            return Loss(-log_probs.sum(), count)
        # Each micro-batch adds the step's divergence for each of its tokens, so that the global batch adds it once.
        divergence = count * self.anchor.divergence(self)
        return Loss(self.anchor.weight * divergence - log_probs.sum(), count, {"anchor": divergence})

    def validation_step(self, share: Share[TextBatch]) -> None:
        self.evaluate_loss(share.batch, share.size)

    def test_step(self, share: Share[TextBatch]) -> None:
        self.evaluate_loss(share.batch, share.size)

    def predict_step(self, share: Share[PromptBatch]) -> list[Reply]:
        return write_replies(self.backbone, self.chat, share)

    def on_validation_epoch_end(self) -> None:
        self.log_evaluated_loss("val")

    def on_test_epoch_end(self) -> None:
        self.log_evaluated_loss("test")
