import json

import pytest
import torch

from datamodules import InputError
from tests.processes import launch, run_on_two_ranks
from tests.runs import assert_same_run, command, predictions, results, run, series, weights, zero_config

REWARDS = ["--model.reward=[tests.rewards:spaces,tests.rewards:commas]", "--model.reward_weights=[1,-0.5]"]
SHORT = ["--data.builtin_sizes=[10,3,3]", "--data.max_new_tokens=2", "--model.group_size=3", "--model.warmup=0"]
SGD = ["--trainer.precision=32-true", "--model.optimizer=sgd", "--model.lr=0.05", "--trainer.gradient_clip_val=0"]
ROUNDS = {"single": [], "several": ["--data.ppo_epochs=2", "--model.kl_coef=0.1", "--model.baseline=rloo"]}


@pytest.fixture(scope="module")
def job(tiny):
    watch = "--model.watch=tests.rewards:characters"
    return lambda rounds: ["--model.name", tiny(depth=2), *REWARDS, watch, *SHORT, *SGD, *ROUNDS[rounds]]


@pytest.fixture(scope="module")
def alone(job, tmp_path_factory):
    return {each: run("grpo", "fit", tmp_path_factory.mktemp(each), *job(each)) for each in ROUNDS}


@pytest.fixture(scope="module")
def ranked(job, tmp_path_factory):
    pytest.importorskip("deepspeed")
    folder = tmp_path_factory.mktemp("ranked")
    shares = ["--data.batch_size=1", "--trainer.accumulate_grad_batches=2", "--data.rollout_batch_size=4"]
    strategies = {"ddp": "--trainer.strategy=ddp", "zero3": zero_config(folder, 3)}
    run_on_two_ranks(
        [
            command("grpo", "fit", folder / f"{rounds}-{name}", *job(rounds), *shares, strategy)
            for rounds in ROUNDS
            for name, strategy in strategies.items()
        ]
    )
    return folder


def test_a_groups_replies_differ_and_each_reward_is_reported(alone):
    folder = alone["single"].folder.path
    assert min(series(folder, "train/distinct").values()) > 0.9
    assert 0 < max(series(folder, "train/tied_groups").values()) < 1
    texts = [each["prediction"] for each in predictions(folder) if each["split"] == "val"]
    found = results(folder)
    assert found["val/reward"] == pytest.approx(sum(text.count(" ") - text.count(",") / 2 for text in texts) / 3)
    assert found["val/rewards/characters"] == pytest.approx(sum(map(len, texts)) / 3)


@pytest.mark.parametrize("rounds", ROUNDS)
@pytest.mark.parametrize("strategy", ["ddp", "zero3"])
def test_two_ranks_agree_with_one_process(alone, ranked, rounds, strategy):
    assert_same_run(ranked / f"{rounds}-{strategy}", alone[rounds].folder.path)


def test_a_run_killed_in_mid_round_ends_as_an_unbroken_one(job, alone, tmp_path):
    killer = {"class_path": "tests.watchers.Signal", "init_args": {"name": "SIGKILL", "step": 3}}
    flags = ["--checkpoint.every_n_steps=1", f"--trainer.callbacks={json.dumps([killer])}"]
    launch(command("grpo", "fit", tmp_path, *job("several"), *flags), -9)
    run("grpo", "fit", tmp_path, "--ckpt_path=last", "--trainer.callbacks=null")
    assert_same_run(tmp_path, alone["several"].folder.path, 1e-6)


def test_the_monitors_measure_and_leave_no_trace(job, alone, tmp_path, write_rows):
    labelled = write_rows([{"text": f"{who} {n}", "label": who} for n in range(8) for who in ("Alice", "Bob")])
    monitors = ["--curvature.every_n_steps=2", "--curvature.max_products=3", "--probes.every_n_steps=2"]
    run("grpo", "fit", tmp_path / "run", *job("single"), *monitors, f"--data.probe_path={labelled}")
    found = results(tmp_path / "run")
    assert found["curvature/lambda_max"] > 0 and any(key.startswith("probes/label/") for key in found)
    assert not any(key.endswith("failed") for key in found)
    torch.testing.assert_close(weights(tmp_path / "run"), weights(alone["single"].folder.path), rtol=0, atol=0)


def test_a_tiny_model_learns(tiny, tmp_path):
    flags = ["--model.reward=tests.rewards:spaces", "--data.builtin_sizes=[48,32,0]", "--data.max_new_tokens=4"]
    run("grpo", "fit", tmp_path, "--model.name", tiny(depth=2), *flags, "--model.tuning=full", "--model.lr=0.02")
    assert results(tmp_path)["val/reward_gain_low"] > 0


def test_the_default_reward_names_the_column_that_it_needs(tiny, tmp_path, write_rows):
    path = write_rows([{"prompt": f"Bob {n}"} for n in range(4)])
    flags = [f"--data.path={path}", "--data.val_fraction=0", "--data.max_new_tokens=1"]
    with pytest.raises(InputError, match="a number in the column `answer`"):
        run("grpo", "fit", tmp_path / "run", "--model.name", tiny(depth=2), *flags)
