"""The loss contract: a module says what its loss on a batch is, as a sum and a count."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from lightning import LightningModule
from torch import Tensor

from datamodules import InputError
from datamodules.batching import Share


@dataclass(frozen=True)
class Loss:
    total: Tensor
    count: int

    @property
    def mean(self) -> Tensor:
        return self.total / self.count


def require_finite(values: Tensor, what: str) -> None:
    if not values.isfinite().all():
        raise InputError(f"{what} is not finite. Lower --model.lr, or use a wider --trainer.precision.")


class LossModule(LightningModule, ABC):
    """Trains on `loss`, divided by the count over the whole window, so that how a window is cut up changes nothing."""

    def __init__(self) -> None:
        super().__init__()
        self._seed = torch.initial_seed()
        self._window_loss: Tensor | float = 0.0

    @abstractmethod
    def loss(self, batch: Any) -> Loss: ...

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        # Dropout then depends only on the place in training, and a resumed run needs no saved random state.
        place = np.random.SeedSequence([self._seed, self.current_epoch, batch_idx, self.global_rank])
        torch.manual_seed(int(place.generate_state(1)[0]))

    def training_step(self, share: Share[Any], batch_idx: int) -> Tensor:
        part = self.loss(share.batch).total * (not share.filler) / share.window_count
        accumulation = self.trainer.accumulate_grad_batches
        self._window_loss = part.detach() + (self._window_loss if batch_idx % accumulation else 0.0)
        if (batch_idx + 1) % accumulation == 0:
            self.log("train/loss", self._window_loss, prog_bar=True, sync_dist=True, reduce_fx="sum", batch_size=1)
        # The parts should add up, but Lightning averages over accumulation and DDP over ranks.
        return part * accumulation * self.trainer.world_size

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        if (loss := self.trainer.callback_metrics.get("train/loss")) is not None:
            require_finite(loss, f"The loss at step {self.global_step}")

    def log_validation_loss(self, batch: Any, filler: bool) -> None:
        """Add a batch to `val/loss`: the sum of all totals over the sum of all counts."""
        loss = self.loss(batch)
        require_finite(loss.total, "The validation loss")
        self.log("val/loss", loss.mean, batch_size=0 if filler else loss.count, prog_bar=True, sync_dist=True)
