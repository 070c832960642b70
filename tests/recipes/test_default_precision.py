"""Where bf16 is the default, a model whose gradient it distorts is trained in float32."""

import pytest
import torch
import yaml
from lightning import Trainer
from lightning.pytorch.plugins import DeepSpeedPrecision
from transformers import AutoModelForCausalLM, AutoTokenizer

from modules.backbone import ModelSource
from modules.backbone.rounding import MAX_GRADIENT_ERROR, bf16_gradient_error
from modules.reward.source import ScorerSource
from recipes.runtime.precision import settle_default_precision
from recipes.runtime.zero import ZeRO
from tests.runs import run, weights

JOB = ["--data.builtin_sizes=[8,0,0]", "--data.batch_size=4", "--model.optimizer=sgd", "--model.lr=0.1"]
HOST = torch.device("cpu")


@pytest.fixture(scope="module")
def fragile(tiny, tmp_path_factory):
    """A model with a large constant in its residual stream. Layer norm takes it off, but bf16 has rounded by then."""
    folder, healthy = tmp_path_factory.mktemp("fragile"), tiny("gpt_neox", 2)
    model = AutoModelForCausalLM.from_pretrained(healthy)
    model.get_input_embeddings().weight.data += 100
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(healthy).save_pretrained(folder)
    return str(folder)


@pytest.fixture
def bf16_by_default(monkeypatch):
    monkeypatch.setattr("recipes.runtime.trainer.default_precision", lambda *_: "bf16-mixed")


def stored_precision(folder):
    return yaml.safe_load((folder / "config.yaml").read_text())["trainer"]["precision"]


@pytest.mark.parametrize("kind", [ModelSource, ScorerSource])
def test_the_measure_tells_a_fragile_model_from_the_same_one_without_the_constant(tiny, fragile, kind):
    assert 0 < bf16_gradient_error(kind(tiny("gpt_neox", 2)), HOST) < 0.1
    assert bf16_gradient_error(kind(fragile), HOST) > MAX_GRADIENT_ERROR


def test_every_architecture_can_be_measured(any_model):
    assert 0 < bf16_gradient_error(ModelSource(any_model), HOST) < 1


def test_a_fragile_model_trains_as_in_float32_by_default(fragile, tmp_path, bf16_by_default, capsys):
    run("sft", "fit", tmp_path / "default", *JOB, "--model.name", fragile)
    assert "Using 32-true" in capsys.readouterr().err
    run("sft", "fit", tmp_path / "exact", *JOB, "--model.name", fragile, "--trainer.precision=32-true")
    assert stored_precision(tmp_path / "default") == "32-true"
    torch.testing.assert_close(weights(tmp_path / "default"), weights(tmp_path / "exact"), rtol=0, atol=0)


def test_a_healthy_model_keeps_bf16_and_the_check_leaves_no_trace(tiny, tmp_path, bf16_by_default):
    job = [*JOB, "--model.name", tiny("gpt_neox", 2)]
    run("sft", "fit", tmp_path / "default", *job)
    run("sft", "fit", tmp_path / "asked", *job, "--trainer.precision=bf16-mixed")
    assert stored_precision(tmp_path / "default") == "bf16-mixed"
    torch.testing.assert_close(weights(tmp_path / "default"), weights(tmp_path / "asked"), rtol=0, atol=0)


def test_a_precision_that_was_given_stays_also_over_a_resume(fragile, tmp_path, bf16_by_default):
    run("sft", "fit", tmp_path, *JOB, "--model.name", fragile, "--trainer.precision=bf16-mixed")
    resumed = run("sft", "fit", tmp_path, "--ckpt_path=last", "--trainer.max_epochs=2")
    assert (resumed.trainer.precision, resumed.trainer.global_step) == ("bf16-mixed", 4)


def test_deepspeed_keeps_its_own_plugin_when_the_precision_changes(fragile):
    pytest.importorskip("deepspeed")
    trainer = Trainer(accelerator="cpu", strategy=ZeRO(on_cpu=True, stage=2), precision="bf16-mixed", logger=False)
    assert settle_default_precision(trainer, ModelSource(fragile)) == "32-true"
    assert isinstance(trainer.precision_plugin, DeepSpeedPrecision)
