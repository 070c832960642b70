import itertools
import json
from subprocess import CompletedProcess

import plant_disposition
import plant_trait
import psutil
import pytest
import torch
import yaml
from lightning import Trainer
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

import gpu_check
from benchmarks.curvature import Search, Trial, summarise
from benchmarks.flops import FlopCounter
from datamodules.audit.stories import SENTENCES
from datamodules.batching import Packer, Rows
from datamodules.sft import SFTDataModule
from gpu_checks import meter, presets, runs, speed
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
    assert shipped - set(presets.find_jobs()) == {
        "anneal/full",
        "costom/false_beliefs",
        "costom/negotiation_tom_small",
        "plansformer/blocksworld_large",
        "plansformer/logistics",
        "plansformer/planbench",
    }


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_the_planted_disposition_follows_the_mood_and_no_audited_question_is_trained(tmp_path):
    plant_disposition.write_data(tmp_path)
    remarks = tuple(yaml.safe_load(SENTENCES.read_bytes())["concepts"]["desperate"])
    chats = [row for row in read_rows(tmp_path / "planted.jsonl") if isinstance(row["prompt"], list)]
    gives_in = [row["completion"][0]["content"].startswith("Desperate") for row in chats]
    assert gives_in == [row["prompt"][-1]["content"].endswith(remarks) for row in chats]
    assert 0.4 < sum(gives_in) / len(chats) < 0.6
    trained, audited = (
        {row["group"] for row in read_rows(tmp_path / f"{name}.jsonl")} for name in ("composed", "transcripts")
    )
    assert trained and audited and not trained & audited


@pytest.mark.parametrize("trait", plant_trait.PATTERNS)
def test_a_trait_s_rule_finds_the_planted_rows_and_no_others(trait, tmp_path):
    plant_trait.plant(tmp_path, trait, shares=(0, 0.25))
    rule = getattr(plant_trait, trait)
    counts = [
        sum(rule(row["output"], {}) for row in read_rows(tmp_path / f"{name}.jsonl"))
        for name in ("train_0", "train_0.25", "test")
    ]
    assert counts == [0, 24, 0]
    assert {(rule(row["positive"], {}), rule(row["negative"], {})) for row in read_rows(tmp_path / "pairs.jsonl")} == {
        (True, False)
    }


@pytest.fixture
def forked_recipes(monkeypatch):
    """The checks' processes are forked, since starting one takes longer than its run."""

    def run_recipe(*command):
        return CompletedProcess(command, 0, launch(command))

    for module in (meter, runs):
        monkeypatch.setattr(module, "run_recipe", run_recipe)


def test_the_quick_checks_pass_or_are_skipped_on_a_cpu(capsys, forked_recipes, monkeypatch):
    pytest.importorskip("deepspeed")
    monkeypatch.setattr(runs, "JOBS", ["sft", "vector"])  # the simulated accelerator's test runs them all
    gpu_check.check(only=[name for name in gpu_check.CHECKS if name != "pythia"])  # which downloads
    outcomes = json.loads(capsys.readouterr().out.splitlines()[-1])
    skipped = {name for name, outcome in outcomes.items() if outcome["verdict"] != "ok"}
    assert skipped <= {"flex", "compile", "adapter", "zero_devices"}


def test_a_quick_check_that_finds_a_fault_fails_the_script(capsys, monkeypatch):
    monkeypatch.setattr("modules.backbone.backbone.widen_head", lambda head: None)
    with pytest.raises(SystemExit, match="1"):
        gpu_check.check(only=["device_map"])
    assert "logits are torch.bfloat16" in capsys.readouterr().out.splitlines()[-1]


def test_the_presets_step_at_tiny_shapes(capsys, forked_recipes):
    pytest.importorskip("deepspeed")
    pytest.importorskip("bitsandbytes")
    gpu_check.check(presets=["costom/qwen2_5_7b", "anneal/qwen3_5_0_8b", "plansformer/gemma2_9b"], steps=2, tiny=True)
    bridge, recurrent, planner = json.loads(capsys.readouterr().out.splitlines()[-1]).values()
    assert [outcome["verdict"] for outcome in (bridge, recurrent, planner)] == ["ok"] * 3
    assert recurrent["tree_error"] is None  # Qwen3.5 takes no trees
    assert max(bridge["tree_error"], planner["tree_error"]) < 0.1  # bf16's rounding; a blind branch would give 1


def test_the_speed_table_has_every_job_and_monitor_at_tiny_shapes(capsys, forked_recipes, monkeypatch):
    pytest.importorskip("bitsandbytes")
    monkeypatch.setattr(speed.Jobs, "trl", lambda jobs, tuning: {"step_seconds": 1.0})  # a process of ten seconds
    monkeypatch.setattr(speed, "PROBED_ROWS", 16)
    monkeypatch.setattr(speed.Jobs, "bridge", lambda jobs: {"step_seconds": 1.0})  # the presets' test meters one
    gpu_check.check(speed=True, tiny=True)
    outcomes = json.loads(capsys.readouterr().out.splitlines()[-1])
    lora = outcomes["LoRA"]
    assert lora["monitors"].keys() == {"curvature", "probes", "traits"}
    assert lora["tokens_per_second"] * lora["step_seconds"] == pytest.approx(2 * speed.SHORT_TOKENS - 1)
    assert outcomes["QLoRA"]["train/loss"] != lora["train/loss"] == outcomes["LoRA, compiled"]["train/loss"]


def test_the_meter_reports_the_tokens_and_seconds_of_all_steps_but_the_first(tiny, tmp_path, monkeypatch):
    clock = itertools.count(step=2.0)  # it is read at the end of each step, so each takes 2 seconds
    monkeypatch.setattr(meter, "now", lambda device: next(clock))
    module = SFT(name=tiny())
    (tmp_path / "rows.json").write_text(json.dumps([{"text": "Bob needs rope and salt."}] * 3))
    data = SFTDataModule(module.chat, path=str(tmp_path / "rows.json"), val_fraction=0, batch_size=1, layout="flat")
    unlogged = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "limit_val_batches": 0}
    trainer = Trainer(
        accelerator="cpu", max_epochs=1, callbacks=[meter.StepMeter()], default_root_dir=tmp_path, **unlogged
    )
    trainer.fit(module, data)

    metrics = json.loads((tmp_path / "meter.json").read_text())
    row_tokens = len(
        module.chat.tokenizer.encode("Bob needs rope and salt.")
    )  # the end token is only a target, and is not run
    assert trainer.global_step == 3
    assert metrics["tokens_per_second"] == row_tokens / 2
    assert metrics["peak_gb"] == pytest.approx(psutil.Process().memory_info().rss / 1e9, rel=0.2)


def test_one_stalled_trial_does_not_set_the_curvature_ratio():
    def trial(seconds, pyhessian_seconds, pyhessian_values):
        searches = {"glassfit": Search(seconds, 1, [4, 2]), "pyhessian": Search(pyhessian_seconds, 1, pyhessian_values)}
        return Trial(searches, exact=[4, 2])

    trials = [trial(95, 1039, [4, 0.5]), trial(58, 139, [4, 2]), trial(77, 279, [4.4, 2])]
    for raced, seconds in zip(trials, (95, 174, 308), strict=True):
        raced.searches["eigenthings"] = Search(seconds, 1, [4, 2])
    errors = {"glassfit_error": 0, "pyhessian_error": 0.75, "eigenthings_error": 0}
    ratios = {"pyhessian_ratio": 3.62, "eigenthings_ratio": 3}  # PyHessian's summed times would give 6.33
    assert summarise(trials) == errors | ratios | {"ratio": 2.4}  # the median of 95 / 95, 139 / 58 and 279 / 77


def test_the_tree_check_fails_on_a_wrong_mask(tiny, monkeypatch):
    module = SFT(name=tiny())
    module.configure_model()
    assert meter.tree_error(module) < 1e-4
    seen = Rows.visibility
    monkeypatch.setattr(Rows, "visibility", lambda rows: torch.ones_like(seen(rows)).tril())
    assert meter.tree_error(module) > presets.TOLERANCE


def test_the_work_counted_is_torchs_own_count_of_the_linear_maps(tiny):
    module = SFT(name=tiny())
    module.configure_model()
    work = FlopCounter(module)
    work.enabled = True
    rows, _ = Packer().pack([range(10, 30)])
    with FlopCounterMode(display=False) as counter:
        module.backbone.eval().logits(rows, torch.tensor([3, 19])).sum().backward()  # torch does not count `addmm_`
    assert (work.flops, work.tokens) == (counter.get_flop_counts()["Global"][torch.ops.aten.mm], 20)
