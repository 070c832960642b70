import json
from subprocess import CompletedProcess

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

import gpu_check
from benchmarks.flops import Work
from datamodules.batching import Packer, Rows
from gpu_checks import presets, runs
from modules import SFT
from random_models import SHAPES, shape_of
from tests.processes import launch

BILLIONS = (8.03, 1.24, 7.62, 8.19, 0.75, 8.95, 9.24)  # as published; for Qwen3.5, without its vision tower


@pytest.mark.parametrize(("name", "billions"), list(zip(SHAPES, BILLIONS, strict=True)))
def test_a_real_shape_has_the_published_size(name, billions):
    with torch.device("meta"):
        assert round(AutoModelForCausalLM.from_config(shape_of(name)).num_parameters() / 1e9, 2) == billions


def test_only_the_presets_for_a_cpu_go_unchecked():
    shipped = {f"{recipe}/{name}" for recipe in presets.RECIPES for name in presets.find_presets(recipe)}
    assert shipped - set(presets.find_jobs()) == {"costom/negotiation_tom_small", "plansformer/planbench"}


@pytest.fixture
def forked_recipes(monkeypatch):
    """The checks' processes are forked, since starting one takes longer than its run."""

    def run_recipe(*command):
        return CompletedProcess(command, 0, launch(command))

    for module in (presets, runs):
        monkeypatch.setattr(module, "run_recipe", run_recipe)


def test_the_quick_checks_pass_or_are_skipped_on_a_cpu(capsys, forked_recipes, monkeypatch):
    pytest.importorskip("deepspeed")
    monkeypatch.setattr(runs, "JOBS", ["sft", "vector"])  # the simulated accelerator's test runs them all
    gpu_check.check(only=[name for name in gpu_check.CHECKS if name != "pythia"])  # which downloads
    found = json.loads(capsys.readouterr().out.splitlines()[-1])
    skipped = {name for name, outcome in found.items() if outcome["verdict"] != "ok"}
    assert skipped <= {"flex", "adapter", "zero_devices"}


def test_a_quick_check_that_finds_a_fault_fails_the_script(capsys, monkeypatch):
    monkeypatch.setattr("modules.backbone.backbone.widen_head", lambda head: None)
    with pytest.raises(SystemExit, match="1"):
        gpu_check.check(only=["device_map"])
    assert "logits are torch.bfloat16" in capsys.readouterr().out.splitlines()[-1]


def test_the_presets_step_at_tiny_shapes(capsys, forked_recipes):
    pytest.importorskip("deepspeed")
    pytest.importorskip("bitsandbytes")
    gpu_check.check(presets=["costom/qwen2_5_7b", "anneal/qwen3_5_0_8b", "plansformer/gemma2_9b"], steps=2, tiny=True)
    found = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert [own["tree_error"] is None for own in found.values()] == [False, True, False]
    assert all(own["tokens_per_second"] > 0 and own["peak_gb"] > 0 for own in found.values())


def test_the_tree_check_fails_on_a_wrong_mask(tiny, monkeypatch):
    module = SFT(name=tiny())
    module.configure_model()
    assert presets.tree_error(module) < 1e-4
    seen = Rows.visibility
    monkeypatch.setattr(Rows, "visibility", lambda rows: torch.ones_like(seen(rows)).tril())
    assert presets.tree_error(module) > presets.TOLERANCE


def test_the_work_counted_is_torchs_own_count_of_the_linear_maps(tiny):
    module = SFT(name=tiny())
    module.configure_model()
    work, (rows, _) = Work(module), Packer().pack([range(10, 30)])
    work.on = True
    with FlopCounterMode(display=False) as counter:
        module.backbone.eval().logits(rows, torch.tensor([3, 19])).sum().backward()  # torch does not count `addmm_`
    assert (work.flops, work.tokens) == (counter.get_flop_counts()["Global"][torch.ops.aten.mm], 20)
