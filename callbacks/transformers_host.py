"""transformers' `Trainer`, and so TRL's trainers, as the host of an instrument."""

import copy
import os
import random
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import islice
from typing import Any

from torch import Tensor, nn
from torch.utils.data import IterableDataset
from tqdm.auto import tqdm
from transformers import PrinterCallback, ProgressCallback

from callbacks.host import FixedBatches, Host
from callbacks.transformers_internals import collate_rows, plain_lm_head, prepare_inputs, scratch_trainer
from datamodules import InputError
from modules.curvature import LossFunction
from modules.isolation import undisturbed
from modules.lightning_internals import infer_batch_size
from modules.loss import Loss

IGNORED_LABEL = -100


class TransformersHost(Host):
    """A transformers trainer and its model, at the present step."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.module = trainer.model
        self.step = trainer.state.global_step
        self.is_training = True
        self.device = trainer.args.device
        self.ranks_on_node = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self.optimizers = [trainer.optimizer]
        self.max_grad_norm = trainer.args.max_grad_norm
        self.tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """Take off the autocast that Accelerate has wrapped the model in, and TRL's fused output layer."""
        attributes = vars(self.module)
        with ExitStack() as stack:
            stack.enter_context(plain_lm_head())
            if "_original_forward" in attributes:
                stack.callback(attributes.__setitem__, "forward", attributes["forward"])
                attributes["forward"] = attributes["_original_forward"]
            yield

    def precision(self) -> AbstractContextManager[Any]:
        return self.trainer.accelerator.autocast()

    def own_loss(self) -> LossFunction:
        return self._loss

    def fix_batches(self, count: int, size: int) -> FixedBatches:
        """Draw rows of the evaluation data, or with none of the training data. Of a stream, take the first."""
        dataset = self.trainer.eval_dataset
        if type(dataset) is dict or type(dataset).__name__.endswith("DatasetDict"):
            dataset = next(iter(dataset.values()))
        dataset = self.trainer.train_dataset if dataset is None else dataset
        if not isinstance(dataset, IterableDataset):
            indices = random.Random(0).sample(range(len(dataset)), min(count * size, len(dataset)))
            rows = [dataset[index] for index in indices]
        else:
            rows = list(islice(copy.deepcopy(dataset), count * size))
        batches = [collate_rows(self.trainer, rows[start : start + size]) for start in range(0, len(rows), size)]
        return FixedBatches(batches, len(rows))

    def place(self, batches: Sequence[Any]) -> list[Any]:
        """Leave out a batch with no trained token, as truncation can make one: its mean loss is NaN."""
        with undisturbed(self.module), self.precision():
            prepared = [prepare_inputs(self.trainer, copy.deepcopy(batch)) for batch in batches]
        if placed := list(filter(self._count, prepared)):
            return placed
        raise InputError("Every label of the monitor's batches is masked. Give HessianMonitor more batches.")

    def log(self, metrics: dict[str, float], headline: dict[str, float]) -> None:
        """Log as `Trainer.log` does. That would print every key, and in TRL also flush the trainer's own averages."""
        trainer = self.trainer
        trainer.state.log_history.append(metrics | {"step": self.step})
        for callback in trainer.callback_handler.callbacks:
            if not isinstance(callback, PrinterCallback | ProgressCallback):
                callback.on_log(trainer.args, trainer.state, trainer.control, logs=dict(metrics), model=self.module)
        if headline and trainer.is_world_process_zero():
            shown = ", ".join(f"{name} {value:.3g}" for name, value in headline.items())
            tqdm.write(f"Step {self.step}: {shown}", file=sys.stderr)

    def _loss(self, module: nn.Module, inputs: Any) -> Loss:
        """Return the trainer's loss, as a sum and a count."""
        count = self._count(inputs)
        divisor = {"num_items_in_batch": count} if self.trainer.compute_loss_func else {}
        mean = scratch_trainer(self.trainer, alone=True).compute_loss(module, copy.copy(inputs), **divisor)
        return Loss(mean * count, count)

    def _count(self, inputs: Any) -> int:
        """Return what a batch counts as: its trained tokens, or where it has no labels its rows."""
        labels = inputs.get("labels") if isinstance(inputs, Mapping) else None
        if not isinstance(labels, Tensor) or labels.dim() != 2 or labels.is_floating_point():
            return infer_batch_size(inputs)
        model: Any = self.module
        is_causal = getattr(model, "can_generate", bool)() and not model.config.is_encoder_decoder
        return int((labels[:, int(is_causal) :] != IGNORED_LABEL).sum())
