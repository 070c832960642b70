"""The instruments on a module that knows nothing of glassfit."""

import csv
import re
import runpy

import pytest
import torch
from lightning import Trainer
from lightning.pytorch.loggers import CSVLogger
from torch.nn.functional import cross_entropy

from callbacks import HessianMonitor, LayerProbes, StepStatistics, instrument
from datamodules import InputError
from datamodules.probing import ProbeSet
from tests.dense import Classifier, assert_extremes, classifier_loss, dense_eigenvalues, pictures
from tests.runs import ROOT

pytestmark = pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")
QUIET = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


def fit(*callbacks, **options):
    trainer = Trainer(
        callbacks=[*callbacks], **{"max_epochs": 1, "logger": False, "accelerator": "cpu"} | QUIET | options
    )
    trainer.fit(module := Classifier())
    module.trainer = None
    return module, trainer


def validation_spectrum(module):
    images, classes = pictures(11, 2)
    return dense_eigenvalues(module, lambda own: cross_entropy(own(images.double()), classes))


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true", "64-true"])
def test_the_logged_eigenvalues_are_those_of_unequal_batches_pooled(precision, tmp_path):
    monitor = HessianMonitor(2, classifier_loss, batches=5)
    module, trainer = fit(monitor, accumulate_grad_batches=2, precision=precision, logger=CSVLogger(tmp_path))
    with (tmp_path / "lightning_logs/version_0/metrics.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["curvature/lambda_max"]]
    assert [row["step"] for row in rows] == ["0", "2", "3"]
    assert_extremes({key: float(cell or 0) for key, cell in rows[-1].items()}, validation_spectrum(module))
    assert trainer.callback_metrics["curvature/lambda_max"] == pytest.approx(float(rows[-1]["curvature/lambda_max"]))


def test_a_monitor_forgets_the_run_before():
    monitor = HessianMonitor(2, classifier_loss, top=0)
    fit(monitor)
    fit(monitor, max_steps=3)
    assert list(monitor.history) == [0, 2, 3]


def test_a_reference_that_the_loss_cannot_take_ends_the_run_before_its_first_step():
    with pytest.raises(TypeError):
        fit(HessianMonitor(2, classifier_loss, top=0, reference=[7]))


def test_stopping_short_of_the_tolerance_is_said():
    with pytest.warns(UserWarning, match="has not converged"):
        fit(monitor := HessianMonitor(loss=classifier_loss, max_products=3))
    assert monitor.latest.products == 3
    assert not monitor.history[0]["curvature/converged"]


def test_a_hessian_that_is_not_finite_does_not_end_the_run():
    with pytest.warns(UserWarning, match="not finite"):
        _, trainer = fit(monitor := HessianMonitor(loss=lambda *call: classifier_loss(*call) * torch.nan))
    assert (trainer.global_step, monitor.history[6]) == (6, {"curvature/converged": 0})


def test_a_time_budget_sets_the_spacing(monkeypatch):
    class Clock(instrument.Instrument):
        """A step takes a second, and a measurement two."""

        name, now = "clock", 0

        def prepare(self, host):
            monkeypatch.setattr(instrument, "time", self)

        def monotonic(self):
            return self.now

        def on_train_batch_end(self, *arguments):
            self.now += 1

        def measure(self, host):
            self.now += 2
            return {"now": self.now}

    fit(clock := Clock(1, time_budget=0.2), max_epochs=4)
    assert list(clock.history) == [0, 8, 16, 24]


def test_probes_read_named_submodules_and_keep_their_first_scores_as_a_control():
    fit(probes := LayerProbes(100, layers=["net.0", "net.3"], folds=4), max_epochs=4)
    first, last = probes.history.values()
    assert last["probes/colour/layer_1/accuracy"] > 0.9
    assert last["probes/colour/layer_1/control/untrained"] == first["probes/colour/layer_1/accuracy"] < 0.9
    assert last["probes/colour/n"] == 80


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (HessianMonitor, "Give HessianMonitor a loss"),
        (lambda: HessianMonitor(loss=lambda module, batch: module(batch[0])), "one number"),
        (lambda: HessianMonitor(loss=lambda *call: classifier_loss(*call).detach()), "does not depend"),
        (lambda: HessianMonitor(loss=classifier_loss, parameters="encoder"), "No parameter matches"),
        (lambda: HessianMonitor(loss=classifier_loss, parameters="*.bias"), "not a regular expression"),
        (lambda: HessianMonitor(loss=classifier_loss, memory_gb=1e-6), "needs at least"),
        (lambda: HessianMonitor(time_budget=5), "share of the time"),
        (lambda: LayerProbes(layers=["encoder"]), "no layer 'encoder'"),
        (lambda: LayerProbes(data=ProbeSet(pictures(8, 0)[0], {"same": [1] * 8})), "two classes"),
        (lambda: ProbeSet(pictures(8, 0)[0], {"short": [0, 1]}), "short has 2"),
    ],
)
def test_a_mistake_is_named(make, message):
    with pytest.raises(InputError, match=message):
        fit(make())


def test_the_five_lines_of_the_manual_run(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/curvature.md").read_text("utf-8"), re.DOTALL)[1]
    module = Classifier()
    names = {"classifier": module, "train_loader": module.train_dataloader(), "val_loader": module.val_dataloader()}
    exec(code, names := names | {"Trainer": Trainer, "cross_entropy": cross_entropy})
    module.trainer = None
    assert len([line for line in code.splitlines() if line]) == 5
    assert_extremes(names["monitor"].latest.results(), validation_spectrum(module))


def test_batches_are_weighed_by_their_tensors_and_are_not_augmented():
    class Augmenting(Classifier):
        def on_after_batch_transfer(self, batch, index):
            return [*batch[:-2], batch[-2] * (3 if self.trainer.training else 1), batch[-1]]

    batches = [[["a name"], *batch] for batch in Classifier().val_dataloader()]
    monitor = HessianMonitor(loss=lambda module, batch: classifier_loss(module, batch[1:]), batches=batches)
    Trainer(max_epochs=1, callbacks=[monitor], logger=False, **QUIET).fit(module := Augmenting())
    module.trainer = None
    assert_extremes(monitor.latest.results(), validation_spectrum(module))


def test_a_weight_held_outside_the_module_is_refused():
    held = list((module := Classifier()).parameters())
    monitor = HessianMonitor(loss=lambda *call: classifier_loss(*call) + held[0].square().sum())
    with pytest.raises(InputError, match="stored reference"):
        Trainer(max_epochs=1, callbacks=[monitor], logger=False, **QUIET).fit(module)


def test_two_of_a_kind_log_apart():
    _, trainer = fit(LayerProbes(), LayerProbes(method="mean_difference", prefix="means"))
    assert trainer.callback_metrics.keys() >= {f"{prefix}/colour/layer_0/accuracy" for prefix in ("probes", "means")}


def test_validate_measures_once_and_returns_the_metrics():
    monitors = [HessianMonitor(loss=classifier_loss), LayerProbes()]
    [found] = Trainer(callbacks=monitors, logger=False, **QUIET).validate(module := Classifier(), verbose=False)
    module.trainer = None
    assert_extremes(found, validation_spectrum(module))
    assert "probes/colour/layer_0/accuracy" in found
    assert "probes/colour/layer_0/control/untrained" not in found
    assert [list(monitor.history) for monitor in monitors] == [[0], [0]]


def test_the_gradient_s_norm_is_the_length_of_a_plain_step_before_clipping():
    _, trainer = fit(StepStatistics(), max_steps=1, gradient_clip_val=1e-3)
    start, (moved, _) = Classifier(), fit(max_steps=1)
    step = torch.cat([(new - old).flatten() for new, old in zip(moved.parameters(), start.parameters(), strict=True)])
    assert trainer.callback_metrics["train/grad_norm"].item() == pytest.approx(step.norm().item() / 0.1, rel=1e-4)


def test_the_manual_s_example_settles_at_the_edge_of_stability():
    edges = runpy.run_path(ROOT / "scripts/edge_of_stability.py")["settled_edges"]()
    assert edges == pytest.approx({"gradient descent": 1, "Adam": 1}, rel=0.1)
