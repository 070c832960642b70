"""Whatever `callbacks` exports leaves no trace."""

import random

import numpy as np
import pytest
import torch
from lightning import Trainer, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint, ProgressBar

import callbacks
from callbacks import HessianMonitor, LayerProbes, Progress, StepStatistics
from datamodules.tom import ToMDataModule
from modules.costom import CoSToM
from modules.curvature import CurvatureTracker
from tests.dense import Classifier, classifier_loss

pytestmark = pytest.mark.filterwarnings(
    "ignore:The dirpath has changed", "ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"
)
EXTRAS = {"trace_samples": 2, "density_samples": 1, "density_steps": 2}
CASES = {
    "lanczos": lambda loss: HessianMonitor(3, loss, batches=1, batch_size=1, tolerance=0.3, **EXTRAS),
    "pyhessian": lambda loss: HessianMonitor(100, loss, batches=1, batch_size=1, estimator="pyhessian", top=1),
    "budget": lambda loss: HessianMonitor(loss=loss, batches=1, batch_size=1, tolerance=0.3, time_budget=0.9),
    "probes": lambda loss: LayerProbes(3),
    "progress": lambda loss: Progress(),
    "statistics": lambda loss: StepStatistics(),
}


def test_every_callback_is_covered():
    covered = {type(make(None)).__name__ for make in CASES.values()}
    covered |= {"TransformersCallback", "TraitMonitor", "TraitPrevention"}  # in their own tests
    assert covered == set(callbacks.__all__) - {"Instrument"}


def train(subject, folder, added=(), resume=None):
    seed_everything(0, verbose=False)
    module, data = subject()
    saver = ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    options = {"logger": False, "enable_model_summary": False, "accelerator": "cpu", "accumulate_grad_batches": 2}
    shown = any(isinstance(each, ProgressBar) for each in added)
    trainer = Trainer(max_epochs=2, callbacks=[*added, saver], enable_progress_bar=shown, **options)
    trainer.fit(module, datamodule=data, ckpt_path=resume, weights_only=True)
    return module.state_dict(), torch.rand(1), random.random(), np.random.rand()


@pytest.fixture(scope="module", params=["stranger", "glassfit"])
def subject(request, tiny, tmp_path_factory):
    name = tiny(depth=2)

    def bridge():
        module = CoSToM(name=name, read_layer=1, lora_dropout=0.3, gradient_checkpointing=True)
        return module, ToMDataModule(module.chat, builtin_sizes=(12, 4, 0), batch_size=3, max_rounds=1)

    make, loss = (
        (bridge, None) if request.param == "glassfit" else (lambda: (Classifier(noise=0.5), None), classifier_loss)
    )
    whole = train(make, folder := tmp_path_factory.mktemp("plain"))
    return make, loss, whole, train(make, folder / "resumed", resume=folder / "epoch=0.ckpt")


@pytest.mark.parametrize("case", CASES)
def test_training_ends_the_same_with_it_as_without_also_after_a_resume(subject, case, tmp_path):
    make, loss, whole, resumed = subject
    torch.testing.assert_close(train(make, tmp_path, [first := CASES[case](loss)]), whole, rtol=0, atol=0)
    found = train(make, tmp_path / "resumed", [second := CASES[case](loss)], tmp_path / "epoch=0.ckpt")
    torch.testing.assert_close(found, resumed, rtol=0, atol=0)
    assert case in ("progress", "statistics") or (len(first.history) > 1 and second.history)


def test_an_exception_in_the_loss_leaves_everything_as_it_was():
    def failing(module, batch):
        module.train()(batch[0] + torch.rand(1))
        module.net.register_forward_hook(print)
        raise KeyError

    module = Classifier()
    module.net[0][1].eval()
    module(torch.randn(2, 3, 6, 6)).sum().backward()

    def state():
        tensors = [*module.parameters(), *module.buffers()]
        values = [[each.clone() for each in tensors], [each.grad.clone() for each in module.parameters()]]
        marks = [(each.training, len(each._forward_hooks)) for each in module.modules()]
        return values, torch.get_rng_state(), marks, list(map(id, tensors)), torch.backends.cuda.flash_sdp_enabled()

    before = state()
    with pytest.raises(KeyError):
        CurvatureTracker(failing).prepare(module, [next(iter(module.val_dataloader()))])
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
