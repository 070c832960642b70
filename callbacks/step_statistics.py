"""The learning rate, the gradient's norm and the speed of each training step."""

import time
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from modules.backbone.blocks import find_language_model
from modules.ranks import sum_over_ranks
from modules.training.loss import LossModule


class StepStatistics(Callback):
    """Logs `train/lr`, `train/grad_norm` and, for a language model, `train/tokens_per_second`.

    The rate is the highest group's, and the norm is taken before clipping. Tokens are those that the model embeds in a
    step, on all ranks, so a prefix that rows share counts once. The time is the step's own, without the monitors'.
    """

    def __init__(self) -> None:
        self._counting: RemovableHandle | None = None
        self._step: dict[str, Any] = {}
        self._tokens = 0
        self._began = 0.0

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        def count(embedding: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            if trainer.training and inputs:
                self._began = self._began if self._tokens else time.perf_counter()
                self._tokens += inputs[0].numel()

        self._tokens = 0
        if (model := find_language_model(module)) is not None:
            self._counting = model.get_input_embeddings().register_forward_pre_hook(count)

    def on_before_optimizer_step(self, trainer: Trainer, module: LightningModule, optimizer: Optimizer) -> None:
        self._step["train/lr"] = max(float(group["lr"]) for group in optimizer.param_groups)
        if not isinstance(trainer.strategy, DeepSpeedStrategy):
            gradients = [weight.grad for weight in module.parameters() if weight.grad is not None]
            norm = torch.nn.utils.get_total_norm(gradients)
            if isinstance(module, LossModule):  # which reads it from the device together with its loss
                module.step_metrics.set_shared("train/grad_norm", norm)
            else:
                self._step["train/grad_norm"] = norm

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, out: Any, batch: Any, index: int) -> None:
        if not self._step:  # in the middle of a global batch
            return
        engine: Any = trainer.strategy.model
        if isinstance(trainer.strategy, DeepSpeedStrategy) and (norm := engine.get_global_grad_norm()) is not None:
            self._step["train/grad_norm"] = float(norm)
        if self._counting:
            speed = self._tokens / (time.perf_counter() - self._began)
            self._step["train/tokens_per_second"] = sum_over_ranks(torch.tensor(speed))
        # Lightning would put a number on the device, and read it back.
        module.log_dict({name: torch.as_tensor(value) for name, value in self._step.items()}, batch_size=1)
        self._step = {}
        self._tokens = 0

    def teardown(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        if self._counting:
            self._counting.remove()
            self._counting = None

    def on_exception(self, trainer: Trainer, module: LightningModule, exception: BaseException) -> None:
        self.teardown(trainer, module, "fit")
