import json
from subprocess import CompletedProcess
from types import SimpleNamespace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

import gpu_check
from benchmarks.flops import Work
from datamodules.batching import Packer, Rows
from modules import SFT
from random_models import SHAPES, shape_of
from tests.processes import launch

BILLIONS = (8.03, 1.24, 7.62, 8.19, 0.75, 8.95, 9.24)  # as published; for Qwen3.5, without its vision tower


@pytest.mark.parametrize(("name", "billions"), list(zip(SHAPES, BILLIONS, strict=True)))
def test_a_real_shape_has_the_published_size(name, billions):
    with torch.device("meta"):
        assert round(AutoModelForCausalLM.from_config(shape_of(name)).num_parameters() / 1e9, 2) == billions


def test_only_the_presets_for_a_cpu_go_unchecked():
    presets = {f"{recipe}/{name}" for recipe in gpu_check.RECIPES for name in gpu_check.find_presets(recipe)}
    assert presets - set(gpu_check.find_jobs()) == {"costom/negotiation_tom_small", "plansformer/planbench"}


def test_the_gpu_check_runs_at_tiny_shapes(capsys, monkeypatch):
    pytest.importorskip("deepspeed")
    pytest.importorskip("bitsandbytes")

    def run(command, env):
        launch([command[2].removeprefix("recipes."), *command[3:]])
        return CompletedProcess(command, 0)

    monkeypatch.setattr(gpu_check, "subprocess", SimpleNamespace(run=run))
    gpu_check.check(["costom/qwen2_5_7b", "anneal/qwen3_5_0_8b", "plansformer/gemma2_9b"], steps=2, tiny=True)
    found = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert [own["tree_error"] is None for own in found.values()] == [False, True, False]
    assert all(own["tokens_per_second"] > 0 and own["peak_gb"] > 0 for own in found.values())


def test_the_tree_check_fails_on_a_wrong_mask(tiny, monkeypatch):
    module = SFT(name=tiny())
    module.configure_model()
    assert gpu_check.tree_error(module) < 1e-4
    seen = Rows.visibility
    monkeypatch.setattr(Rows, "visibility", lambda rows: torch.ones_like(seen(rows)).tril())
    assert gpu_check.tree_error(module) > gpu_check.TOLERANCE


def test_the_work_counted_is_torchs_own_count_of_the_linear_maps(tiny):
    module = SFT(name=tiny())
    module.configure_model()
    work, (rows, _) = Work(module), Packer().pack([range(10, 30)])
    work.on = True
    with FlopCounterMode(display=False) as counter:
        module.backbone.eval().logits(rows, torch.tensor([3, 19])).sum().backward()  # torch does not count `addmm_`
    assert (work.flops, work.tokens) == (counter.get_flop_counts()["Global"][torch.ops.aten.mm], 20)
