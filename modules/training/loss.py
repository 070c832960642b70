"""The loss contract: a module says what its loss on a batch is, and training divides it over the global batch."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from lightning import LightningModule
from torch import Tensor

from datamodules.batching import Share
from datamodules.errors import InputError, setting
from modules.lightning_internals import is_accumulating
from modules.loss import Loss, LossSums
from modules.ranks import gather_in_order
from modules.training.step_metrics import StepMetrics


class NotFinite(InputError):
    """Training has diverged. All ranks raise this together."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"{what} is not finite. Start anew, or from the last checkpoint's `export`, with a lower "
            f"{setting('model.lr')} or a wider {setting('trainer.precision')}."
        )


class LossModule(LightningModule, ABC):
    """A LightningModule that trains on `loss`, divided by the count over the whole global batch.

    So it makes no difference how ranks and gradient accumulation divide that batch.
    """

    def __init__(self) -> None:
        super().__init__()
        self._seed = torch.initial_seed()
        self.step_metrics = StepMetrics()
        # In a dict the metric is no submodule, and so is neither moved to a device without float64 nor sharded.
        self._evaluation_sums: dict[bool, LossSums] = defaultdict(LossSums)  # by whether the trainer is testing
        self._example_totals: dict[bool, list[list[float]]] = defaultdict(list)  # likewise, by batch
        self.example_losses: dict[str, list[float]] = {}  # by split, each example's total in the latest evaluation

    @abstractmethod
    def loss(self, batch: Any) -> Loss:
        """Return the loss on a batch, as a sum and a count."""

    def loss_batches(self, fixed: Sequence[Any]) -> Sequence[Any]:
        """Turn the batches that an instrument has fixed into what `loss` takes at the present weights.

        PPO samples its replies here. All ranks call this together.
        """
        return fixed

    def on_train_start(self) -> None:
        self.step_metrics = StepMetrics()  # an earlier fit may have failed in mid-step
        batches = self.trainer.num_training_batches
        accumulation = self.trainer.accumulate_grad_batches
        if batches % accumulation and not self.trainer.fast_dev_run:  # type: ignore[attr-defined]
            limit = setting("trainer.limit_train_batches")
            raise InputError(f"{limit} must give a multiple of {accumulation}, not {batches}.")

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        # Dropout then depends only on the position in training, and a resumed run needs no saved random state.
        position = np.random.SeedSequence([self._seed, self.current_epoch, batch_idx, self.global_rank])
        torch.manual_seed(int(position.generate_state(1)[0]))

    def training_step(self, share: Share[Any], batch_idx: int) -> Tensor:
        loss = self.loss(share.batch)
        accumulation = self.trainer.accumulate_grad_batches
        sums = {"loss": loss.total} | loss.metrics
        parts = {name: total * (not share.filler) / share.global_count for name, total in sums.items()}
        for name, part in parts.items():
            self.step_metrics.add_part(f"train/{name}", part)
        # The parts should add up, but Lightning averages over accumulation, and DDP and ZeRO over ranks.
        return parts["loss"] * accumulation * self.trainer.world_size

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        """Take the step, and only then wait for its metrics. DeepSpeed has this called for every micro-batch."""
        super().optimizer_step(*args, **kwargs)
        self._log_step_metrics()

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._log_step_metrics()  # any that are left, if a subclass has replaced `optimizer_step`
        self.require_finite_loss()

    def _log_step_metrics(self) -> None:
        if not is_accumulating(self.trainer):
            for name, value in self.step_metrics.read(self.trainer.strategy).items():
                self.log(name, value, prog_bar=name == "train/loss", batch_size=1)

    def require_finite_loss(self) -> None:
        """Raise `NotFinite` if the latest step's loss was NaN or infinite."""
        loss = self.trainer.callback_metrics.get("train/loss")
        if loss is not None and not loss.isfinite():
            raise NotFinite(f"The loss at step {self.global_step}")

    def evaluate_loss(self, batch: Any, size: int) -> None:
        """Add a batch of `size` examples to what `log_evaluated_loss` reports. A filler has the size 0."""
        loss = self.loss(batch)
        self._evaluation_sums[self.trainer.testing].update(loss, size)
        totals = [] if loss.by_example is None else loss.by_example[:size].tolist()
        self._example_totals[self.trainer.testing].append(totals)

    def log_evaluated_loss(self, split: str) -> None:
        """Log `<split>/loss`, the sum of all totals over the sum of all counts, and begin a new sum.

        A sanity check over all validation batches is logged as `<split>/loss_start`.
        """
        sums = self._evaluation_sums.pop(self.trainer.testing, None)
        if sums is None:
            return
        total, count, examples = sums.compute()
        example_totals = self._example_totals.pop(self.trainer.testing)
        if not math.isfinite(total):
            raise NotFinite(f"{split}/loss")
        if not self.trainer.sanity_checking:
            self.example_losses[split] = gather_in_order(example_totals)
            self.log_dict({f"{split}/tokens": count, f"{split}/examples": examples}, sync_dist=True, reduce_fx="max")
            self.log(f"{split}/loss", total / count, prog_bar=True, sync_dist=True, reduce_fx="max")
        elif self.trainer.num_sanity_val_steps == math.inf and not self.global_step:
            for logger in self.loggers:
                logger.log_metrics({f"{split}/loss_start": total / count}, step=0)
