"""A step's metrics reach Lightning, whatever a subclass does to the step."""

from dataclasses import replace

import pytest
import torch
from lightning import Trainer

from datamodules.sft import SFTDataModule
from modules.sft import SFT


class WithOwnStep(SFT):
    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure=None):
        optimizer.step(closure=optimizer_closure)


class WithVectorMetric(SFT):
    def loss(self, batch):
        loss = super().loss(batch)
        return replace(loss, metrics={"again": loss.total.detach()[None]})


@pytest.mark.parametrize("kind", [SFT, WithOwnStep, WithVectorMetric])
def test_the_logged_loss_is_the_mean_over_the_global_batchs_tokens(tiny, kind):
    module = kind(name=tiny(depth=2), lr=0.0)
    data = SFTDataModule(module.chat, builtin_sizes=(4, 0, 0), batch_size=2)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = Trainer(accelerator="cpu", max_epochs=1, accumulate_grad_batches=2, limit_val_batches=0, **quiet)
    trainer.fit(module, data)
    expected = module.loss(data.collate()(list(data.encoded["train"]))).mean.detach()
    torch.testing.assert_close(trainer.callback_metrics["train/loss"], expected)
