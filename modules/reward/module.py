"""The LightningModule that learns to prefer one reply to another."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from datamodules.batching import Share
from datamodules.errors import require_at_least
from datamodules.reward.batches import ScoreBatch
from modules.backbone import ModelSource
from modules.backbone.head import read_out
from modules.ranks import gather_in_order
from modules.reward.source import ScorerSource
from modules.training.loss import Loss, NotFinite
from modules.training.tuner import Optimizer, Tuner


class RewardModel(Tuner):
    """Bradley-Terry: a pair's loss is -log sigmoid(r_chosen - r_rejected), with r read at a text's last token.

    Args:
        optimizer: Muon takes adapters only. Its learning rate is on AdamW's scale.
        lr: The peak learning rate. By default 5e-4 for an adapter, and 2e-5 for full tuning.
        centring: Adds this times (r_chosen + r_rejected)², which keeps rewards around 0.
    """

    recipe = "reward"
    writes_replies = False

    def __init__(
        self, optimizer: Optimizer = "adamw", lr: float | None = None, centring: float = 0.0, **kwargs: Any
    ) -> None:
        default = 2e-5 if kwargs.get("tuning") == "full" else 5e-4
        super().__init__(optimizer=optimizer, lr=default if lr is None else lr, **kwargs)
        require_at_least(0, "model", centring=centring)
        self.scored: dict[str, Tensor] = {}  # by split, [pairs, 2]: the latest rewards of chosen and rejected
        self._batches: list[list[list[float]]] = []

    def open_source(self, name: str, trust_remote_code: bool, revision: str | None = None) -> ModelSource:
        return ScorerSource(name, trust_remote_code, revision)

    def forward(self, batch: ScoreBatch) -> Tensor:
        """Return each text's reward, [examples, texts in each]."""
        states = self.backbone.final_states(batch.rows, batch.ends.flatten())
        return read_out(self.backbone.model.get_submodule("score"), states).view_as(batch.ends)

    def loss(self, batch: ScoreBatch) -> Loss:
        return self.loss_of(self(batch))

    def loss_of(self, rewards: Tensor) -> Loss:
        chosen, rejected = rewards.unbind(1)
        losses = self.hparams["centring"] * (chosen + rejected) ** 2 - logsigmoid(chosen - rejected)
        return Loss(losses.sum(), len(losses), {"accuracy": wins(chosen - rejected).sum()})

    def predict_step(self, share: Share[ScoreBatch]) -> list[list[float]]:
        return self(share.batch)[: share.size].tolist()

    def validation_step(self, share: Share[ScoreBatch]) -> None:
        self._batches.append(self.predict_step(share))

    def test_step(self, share: Share[ScoreBatch]) -> None:
        self.validation_step(share)

    def on_validation_epoch_end(self) -> None:
        self._gather("val")

    def on_test_epoch_end(self) -> None:
        self._gather("test")

    def _gather(self, split: str) -> None:
        rewards = torch.tensor(gather_in_order(self._batches))
        self._batches = []
        if not len(rewards) or self.trainer.sanity_checking:
            return
        if not rewards.isfinite().all():
            raise NotFinite(f"{split}/loss")
        self.scored[split] = rewards
        loss = self.loss_of(rewards)
        if self.trainer.state.fn == "fit":
            metrics = {"val/loss": loss.mean.item(), "val/accuracy": loss.metrics["accuracy"].item() / loss.count}
            self.log_dict(metrics, prog_bar=True, sync_dist=True, reduce_fx="max")


def wins(margins: Tensor) -> Tensor:
    """Return 1 where the chosen reply wins, 0 where it loses, and a half for a tie."""
    return (margins.detach().sign() + 1) / 2
