import json

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM

from datamodules import InputError
from tests.processes import launch, run_on_two_ranks
from tests.runs import assert_same_run, command, predictions, results, run, series, weights, zero_config

SHORT = ["--data.builtin_sizes=[14,3,5]", "--data.max_new_tokens=3", "--model.warmup=0"]
SGD = ["--trainer.precision=32-true", "--model.optimizer=sgd", "--model.lr=0.002", "--trainer.gradient_clip_val=0"]
TUNINGS = ["lora", "full"]


@pytest.fixture(scope="module")
def job(tiny):
    return lambda tuning: ["--model.name", tiny(depth=2), f"--model.tuning={tuning}", *SHORT, *SGD]


@pytest.fixture(scope="module")
def alone(job, tmp_path_factory):
    return {
        each: run("dpo", "fit", tmp_path_factory.mktemp(each), *job(each), "--data.batch_size=4") for each in TUNINGS
    }


@pytest.fixture(scope="module")
def ranked(job, tmp_path_factory):
    pytest.importorskip("deepspeed")
    folder = tmp_path_factory.mktemp("ranked")
    shares = ["--data.batch_size=1", "--trainer.accumulate_grad_batches=2"]
    strategies = {"ddp": "--trainer.strategy=ddp", "zero3": zero_config(folder, 3)}
    run_on_two_ranks(
        [
            command("dpo", "fit", folder / f"{tuning}-{name}", *job(tuning), *shares, strategy)
            for tuning in TUNINGS
            for name, strategy in strategies.items()
        ]
    )
    return folder


@pytest.mark.parametrize("tuning", TUNINGS)
@torch.no_grad()
def test_the_results_are_what_the_export_and_the_base_give_in_plain_transformers(alone, tiny, tuning):
    recipe = alone[tuning]
    folder = recipe.folder.path
    loader = AutoPeftModelForCausalLM if tuning == "lora" else AutoModelForCausalLM
    models = loader.from_pretrained(folder / "export"), AutoModelForCausalLM.from_pretrained(tiny(depth=2))

    def log_prob(model, side):
        ids = torch.tensor(side.ids).long()
        return model(ids[None]).logits[0].log_softmax(-1)[side.trained - 1, ids[side.trained]].sum()

    pairs = recipe.datamodule.encoded["test"]
    now, start = (torch.tensor([[log_prob(model, side) for side in pair] for pair in pairs]) for model in models)
    found = results(folder)
    records = [each for each in predictions(folder) if each["split"] == "test"]
    rewards = torch.tensor([[each["reward_chosen"], each["reward_rejected"]] for each in records])
    torch.testing.assert_close(rewards, 0.1 * (now - start), rtol=0, atol=1e-4)
    assert rewards.abs().max() > 30 * 1e-4  # or the tolerance would pass anything
    assert found["test/accuracy"] == pytest.approx((rewards[:, 0] > rewards[:, 1]).float().mean().item())
    assert found["test/control/untuned"] == pytest.approx((start[:, 0] > start[:, 1]).float().mean().item())
    assert found["test/rejected/log_prob_change"] == pytest.approx((now - start)[:, 1].mean().item(), abs=1e-3)
    assert found["test/replies/length"] == found["test/replies/length_start"] == 3
    assert series(folder)[0] == pytest.approx(torch.tensor(2.0).log().item(), abs=1e-5)
    assert not hasattr(recipe.model, "reference")


@pytest.mark.parametrize("tuning", TUNINGS)
@pytest.mark.parametrize("strategy", ["ddp", "zero3"])
def test_two_ranks_agree_with_one_process(alone, ranked, tuning, strategy):
    assert_same_run(ranked / f"{tuning}-{strategy}", alone[tuning].folder.path, 2e-4)


def test_a_killed_run_ends_as_an_unbroken_one(job, alone, tmp_path):
    killer = {"class_path": "tests.watchers.Signal", "init_args": {"name": "SIGKILL", "step": 3}}
    flags = ["--data.batch_size=4", "--checkpoint.every_n_steps=1", f"--trainer.callbacks={json.dumps([killer])}"]
    launch(command("dpo", "fit", tmp_path, *job("full"), *flags), -9)
    run("dpo", "fit", tmp_path, "--ckpt_path=last", "--trainer.callbacks=null")
    assert_same_run(tmp_path, alone["full"].folder.path, 1e-6)


@pytest.mark.parametrize("tuning", TUNINGS)
def test_the_monitors_measure_and_leave_no_trace(job, alone, tmp_path, write_rows, tuning):
    labelled = write_rows([{"text": f"{who} {n}", "label": who} for n in range(8) for who in ("Alice", "Bob")])
    other = write_rows([{"instruction": "Bob?", "chosen": "rope", "rejected": "salt"}], "other.jsonl")
    curvature = ["--curvature.every_n_steps=3", "--curvature.max_products=3", f"--curvature.reference_path={other}"]
    probes = ["--probes.every_n_steps=3", f"--data.probe_path={labelled}"]
    run("dpo", "fit", tmp_path / "run", *job(tuning), "--data.batch_size=4", *curvature, *probes)
    found = results(tmp_path / "run")
    assert found["curvature/lambda_max"] > 0 and any(key.startswith("probes/label/") for key in found)
    assert not any(key.endswith("failed") for key in found)
    torch.testing.assert_close(weights(tmp_path / "run"), weights(alone[tuning].folder.path), rtol=0, atol=0)


def test_a_run_is_scored_by_its_checkpoint_and_its_export_is_refused(alone, tmp_path):
    folder = alone["full"].folder.path
    run("dpo", "test", tmp_path / "again", f"--ckpt_path={folder}/checkpoints/last.ckpt", "--trainer.precision=32-true")
    assert results(tmp_path / "again")["test/margin"] == pytest.approx(results(folder)["test/margin"], abs=1e-5)
    with pytest.raises(InputError, match="--ckpt_path last"):
        run("dpo", "test", tmp_path / "export", f"--model.name={folder}/export")


def test_a_checkpoint_is_not_scored_against_another_reference(alone, tmp_path):
    folder = alone["lora"].folder.path
    with pytest.raises(InputError, match="would take its place"):
        run("dpo", "test", tmp_path, f"--ckpt_path={folder}/checkpoints/last.ckpt", f"--model.name={folder}/export")


def test_a_model_that_has_not_moved_has_no_implicit_reward_in_bf16(tiny, tmp_path):
    flags = ["--model.tuning=full", "--model.lr=0", "--trainer.precision=bf16-mixed", "--trainer.max_steps=1"]
    run("dpo", "fit", tmp_path, "--model.name", tiny(depth=2), *SHORT, *flags)
    assert {each[f"reward_{side}"] for each in predictions(tmp_path) for side in ("chosen", "rejected")} == {0}
