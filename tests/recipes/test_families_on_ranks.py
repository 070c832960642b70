"""Experts, trained token rows and unused towers on two ranks, and over a resume, against one process."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.families import save_family
from tests.modules.test_saved_adapters import with_unused_end_token
from tests.processes import run_on_two_ranks
from tests.runs import command, results, run, weights, zero_config

SMALL = ["--data.builtin_sizes=[4,2,0]", "--trainer.max_steps=2", "--trainer.limit_predict_batches=0"]
SMALL += ["--model.schedule=constant", "--model.warmup=0"]
SGD = ["--model.optimizer=sgd", "--model.lr=0.1", "--trainer.gradient_clip_val=0"]


def test_two_ranks_train_what_one_process_trains(tmp_path):
    pytest.importorskip("deepspeed")
    experts = with_unused_end_token(save_family(tmp_path / "mixtral", "mixtral"), tmp_path / "experts")
    tied = with_unused_end_token(save_family(tmp_path / "llama", "llama"), tmp_path / "tied")
    jobs = {
        "experts": [f"--model.name={experts}", "--model.lora_rank=2", "--model.gradient_checkpointing=true"],
        "tied": [f"--model.name={tied}", "--model.lora_rank=2"],
        "towers": [f"--model.name={save_family(tmp_path / 'gemma3', 'gemma3')}", "--model.tuning=full"],
    }
    strategies = {"ddp": "--trainer.strategy=ddp", "zero3": zero_config(tmp_path, 3)}
    pairs = [("experts", "ddp"), ("experts", "zero3"), ("tied", "zero3"), ("towers", "ddp"), ("towers", "zero3")]
    on_two = [*SMALL, *SGD, "--data.batch_size=1", "--trainer.devices=2"]
    run_on_two_ranks(
        [command("sft", "fit", tmp_path / f"{job}-{how}", *jobs[job], *on_two, strategies[how]) for job, how in pairs]
    )
    for job, flags in jobs.items():
        run("sft", "fit", tmp_path / f"{job}-alone", *flags, *SMALL, *SGD, "--data.batch_size=2")
    for job, how in pairs:
        found, expected = tmp_path / f"{job}-{how}", tmp_path / f"{job}-alone"
        torch.testing.assert_close(weights(found), weights(expected), rtol=0, atol=1e-4)
        assert results(found)["val/loss"] == pytest.approx(results(expected)["val/loss"], abs=1e-4)
    trained = " ".join(weights(tmp_path / "experts-zero3"))
    assert "experts.lora_B" in trained and "lm_head.token_adapter" in trained


def test_a_checkpoint_that_holds_the_towers_resumes_to_the_same_weights(tmp_path, monkeypatch):
    """The first release counted a vision tower among the trained weights."""
    base = save_family(tmp_path / "gemma3", "gemma3")
    flags = [f"--model.name={base}", "--model.tuning=full", "--model.lr=0.01", *SMALL, "--data.batch_size=2"]
    run("sft", "fit", tmp_path / "unbroken", *flags)
    with monkeypatch.context() as patch:
        patch.setattr("modules.backbone.backbone.tower_parameters", lambda model: set())
        run("sft", "fit", tmp_path / "old", *flags, "--trainer.max_steps=1")
    assert any("vision_tower" in name for name in torch.load(tmp_path / "old/checkpoints/last.ckpt")["state_dict"])
    run("sft", "fit", tmp_path / "old", "--ckpt_path=last", "--trainer.max_steps=2")
    torch.testing.assert_close(weights(tmp_path / "old"), weights(tmp_path / "unbroken"), rtol=0, atol=0)
    towers = [AutoModelForCausalLM.from_pretrained(name).model.vision_tower for name in (base, tmp_path / "old/export")]
    torch.testing.assert_close(towers[0].state_dict(), towers[1].state_dict(), rtol=0, atol=0)
