"""The loss contract: a module says what its loss on a batch is, as a sum and a count."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from lightning import LightningModule
from torch import Tensor

from datamodules import InputError
from datamodules.batching import Share
from modules.ranks import gather_in_order


@dataclass(frozen=True)
class Loss:
    total: Tensor
    count: int
    figures: dict[str, Tensor] = field(default_factory=dict)  # other sums over what is counted, to log as means

    @property
    def mean(self) -> Tensor:
        return self.total / self.count


class NotFinite(InputError):
    """Training has diverged. All ranks raise this together."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"{what} is not finite. Start anew, or from the last checkpoint's `export`, with a lower --model.lr or a "
            "wider --trainer.precision."
        )


class LossModule(LightningModule, ABC):
    """Trains on `loss`, divided by the count over the whole window, so that how a window is cut up changes nothing."""

    def __init__(self) -> None:
        super().__init__()
        self._seed = torch.initial_seed()
        self._window: dict[str, Tensor] = {}
        self._evaluated: list[list[tuple[float, int, int]]] = []

    @abstractmethod
    def loss(self, batch: Any) -> Loss: ...

    def loss_batches(self, fixed: Sequence[Any]) -> Sequence[Any]:
        """What `loss` takes at the present weights, for batches that an instrument has fixed. All ranks call this."""
        return fixed

    def on_train_start(self) -> None:
        batches, accumulation = self.trainer.num_training_batches, self.trainer.accumulate_grad_batches
        if batches % accumulation and not self.trainer.fast_dev_run:  # type: ignore[attr-defined]
            raise InputError(f"--trainer.limit_train_batches must give a multiple of {accumulation}, not {batches}.")

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        # Dropout then depends only on the place in training, and a resumed run needs no saved random state.
        place = np.random.SeedSequence([self._seed, self.current_epoch, batch_idx, self.global_rank])
        torch.manual_seed(int(place.generate_state(1)[0]))

    def training_step(self, share: Share[Any], batch_idx: int) -> Tensor:
        loss, accumulation = self.loss(share.batch), self.trainer.accumulate_grad_batches
        sums = {"loss": loss.total} | loss.figures
        parts = {name: total * (not share.filler) / share.window_count for name, total in sums.items()}
        for name, part in parts.items():
            self._window[name] = total = part.detach() + (self._window[name] if batch_idx % accumulation else 0.0)
            if (batch_idx + 1) % accumulation == 0:
                shown = name == "loss" and accumulation == 1  # Lightning reads such a figure after every batch
                self.log(f"train/{name}", total, prog_bar=shown, sync_dist=True, reduce_fx="sum", batch_size=1)
        # The parts should add up, but Lightning averages over accumulation, and DDP and ZeRO over ranks.
        return parts["loss"] * accumulation * self.trainer.world_size

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        if (batch_idx + 1) % self.trainer.accumulate_grad_batches == 0:  # once a step, since it waits for the GPU
            self.require_finite_loss()

    def require_finite_loss(self) -> None:
        if (loss := self.trainer.callback_metrics.get("train/loss")) is not None and not loss.isfinite():
            raise NotFinite(f"The loss at step {self.global_step}")

    def evaluate_loss(self, batch: Any, size: int) -> None:
        """Add a batch of `size` examples, or a filler of none, to what `log_evaluated_loss` reports."""
        loss = self.loss(batch)
        self._evaluated.append([(loss.total.item(), loss.count, size)] if size else [])

    def log_evaluated_loss(self, split: str) -> None:
        """Log the sum of all totals over the sum of all counts. A sanity check of all batches gives `loss_start`."""
        batches, self._evaluated = self._evaluated, []
        if not batches:
            return
        total, count, size = map(sum, zip(*gather_in_order(batches), strict=True))
        if not math.isfinite(total):
            raise NotFinite(f"{split}/loss")
        if not self.trainer.sanity_checking:
            figures = {f"{split}/tokens": count, f"{split}/examples": size}
            self.log_dict({name: float(value) for name, value in figures.items()}, sync_dist=True, reduce_fx="max")
            self.log(f"{split}/loss", total / count, prog_bar=True, sync_dist=True, reduce_fx="max")
        elif self.trainer.num_sanity_val_steps == math.inf and not self.global_step:
            for logger in self.loggers:
                logger.log_metrics({f"{split}/loss_start": total / count}, step=0)
