import json

import pytest
import torch
from lightning import Trainer
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM

from datamodules import InputError
from datamodules.ppo import PromptDataModule
from modules.ppo import PPO
from recipes.ppo import PPORecipe
from tests.processes import launch, run_on_two_ranks
from tests.runs import assert_same_run, command, predictions, results, run, series, weights, zero_config

SPACES = "--model.reward=tests.rewards:spaces"
SHORT = [SPACES, "--data.builtin_sizes=[14,3,3]", "--data.max_new_tokens=6", "--data.minibatches=2"]
SGD = ["--model.optimizer=sgd", "--model.lr=0.05", "--trainer.gradient_clip_val=0"]
LEARNING = [SPACES, "--data.builtin_sizes=[384,32,0]", "--data.max_new_tokens=4", "--data.minibatches=1"]
LEARNING += ["--model.tuning=full", "--model.lr=0.02", "--data.ppo_epochs=1", "--model.missing_eos_penalty=0"]
LEARNING += ["--model.schedule=constant"]


@pytest.fixture(scope="module")
def tuned(tiny, tmp_path_factory):
    """An adapter with dropout that has learned to end its replies, after one word or several."""
    folder = tmp_path_factory.mktemp("tuned")
    rows = [{"instruction": f"Bob {n}", "output": "it " * (n % 4) + "is"} for n in range(32)]
    (folder / "rows.json").write_text(json.dumps(rows))
    flags = [
        "--data.path",
        folder / "rows.json",
        "--model.lr=0.02",
        "--model.lora_dropout=0.3",
        "--trainer.max_epochs=8",
    ]
    return run("sft", "fit", folder / "run", "--model.name", tiny("gpt2", 2), *flags).folder.path / "export"


@pytest.fixture(scope="module")
def job(tuned):
    return ["--model.name", tuned, *SHORT, *SGD, "--model.warmup=0"]


@pytest.fixture(scope="module")
def alone(job, tmp_path_factory):
    return run("ppo", "fit", tmp_path_factory.mktemp("alone"), *job, "--data.batch_size=4")


@pytest.fixture(scope="module")
def ranked(job, tiny, tmp_path_factory):
    pytest.importorskip("deepspeed")
    folder = tmp_path_factory.mktemp("ranked")
    shares = ["--data.batch_size=1", "--trainer.accumulate_grad_batches=2", "--data.rollout_batch_size=3"]
    commands = [command("ppo", "fit", folder / f"zero{n}", *job, *shares, zero_config(folder, n)) for n in (1, 2, 3)]
    watched = [*job, *shares, zero_config(folder, 3), "--curvature.every_n_steps=99", "--curvature.max_products=4"]
    commands.append(command("ppo", "fit", folder / "watched", *watched, "--curvature.batch_size=1"))
    for n in (2, 3):
        flags = ["--model.name", tiny(depth=2), *LEARNING, "--data.batch_size=12", zero_config(folder, n)]
        commands.append(command("ppo", "fit", folder / f"learns{n}", *flags))
    run_on_two_ranks(commands)
    return folder


def test_the_first_ratio_is_1_in_bf16_where_the_rows_are_laid_out_alike(tiny, tmp_path):
    flags = ["--data.builtin_sizes=[4,0,0]", "--data.batch_size=4", "--data.minibatches=1", "--data.layout=flat"]
    run("ppo", "fit", tmp_path, "--model.name", tiny(depth=2), *SHORT, *flags, "--trainer.precision=bf16-mixed")
    assert series(tmp_path, "train/ratio")[0] == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "gpt2", "qwen3_5_text", "bloom"])
def test_the_first_ratio_is_1_and_the_first_kl_is_0(tiny, tmp_path, architecture):
    flags = ["--model.temperature=0.7", "--data.builtin_sizes=[4,0,0]", "--data.batch_size=2", "--model.lr=0.01"]
    run("ppo", "fit", tmp_path, "--model.name", tiny(architecture, 2), *SHORT, *flags)
    first = {name: series(tmp_path, f"train/{name}")[0] for name in ("ratio", "kl", "clip_fraction", "update_kl")}
    assert first == pytest.approx({"ratio": 1, "kl": 0, "clip_fraction": 0, "update_kl": 0}, abs=1e-5)
    assert series(tmp_path, "train/update_kl")[1] > 1e-4


@torch.no_grad()
def test_the_reference_is_the_sft_policy_and_the_export_holds_both_stages(alone, tuned, tiny):
    folder, found = alone.folder.path, alone.model.held_out["test"]
    assert (series(folder, "train/kl")[0], series(folder, "train/ratio")[0]) == pytest.approx((0, 1), abs=1e-5)

    def log_prob(model, prompt, episode):
        logits = model(torch.tensor([prompt.ids + episode.ids[:-1]])).logits[0, -len(episode.ids) :]
        return logits.log_softmax(-1)[range(len(episode.ids)), episode.ids].sum().item()

    models = [AutoPeftModelForCausalLM.from_pretrained(path) for path in (folder / "export", tuned)]
    after, before, base = (
        torch.tensor([log_prob(model, *pair) for pair in zip(found.prompts, found.episodes, strict=True)])
        for model in (*models, AutoModelForCausalLM.from_pretrained(tiny("gpt2", 2)))
    )
    assert results(folder)["test/kl"] == pytest.approx((after - before).mean().item(), abs=1e-4)
    assert (after - before).abs().mean() > 0.01 and (before - base).abs().mean() > 1
    assert weights(folder).keys() == weights(tuned.parent).keys()


def test_the_start_is_what_the_sft_model_scores(alone, job, tmp_path):
    run("ppo", "validate", tmp_path, f"--config={alone.folder.path}/config.yaml", *job)
    found, rewards = results(tmp_path), [each["prediction"].count(" ") for each in predictions(tmp_path)]
    assert found["val/reward"] == results(alone.folder.path)["val/reward_start"] == pytest.approx(sum(rewards) / 3)
    assert found["val/reward_start_std"] == pytest.approx(torch.tensor(rewards).float().std().item())
    assert found["val/kl"] == found["val/reward_gain"] == 0


@pytest.mark.parametrize("name", ["zero1", "zero2", "zero3", "watched"])
def test_ranks_whose_replies_end_at_different_times_agree_with_one_process(alone, ranked, name):
    assert 0 < series(alone.folder.path, "train/unfinished")[0] < 1
    if name == "watched":
        torch.testing.assert_close(weights(ranked / name), weights(ranked / "zero3"), rtol=0, atol=0)
        assert results(ranked / name)["curvature/lambda_max"] > 0
    else:
        assert_same_run(ranked / name, alone.folder.path)


@pytest.mark.parametrize("stage", [2, 3])
def test_a_tiny_model_learns_under_zero(ranked, stage):
    found = results(ranked / f"learns{stage}")
    assert found["val/reward"] > found["val/reward_start"] + found["val/reward_start_std"]


def test_a_run_killed_in_mid_round_ends_as_an_unbroken_one(job, alone, tmp_path):
    killer = {"class_path": "tests.watchers.Signal", "init_args": {"name": "SIGKILL", "step": 3}}
    flags = [
        *job,
        "--data.batch_size=4",
        "--checkpoint.every_n_steps=1",
        f"--trainer.callbacks={json.dumps([killer])}",
    ]
    launch(command("ppo", "fit", tmp_path, *flags), -9)
    run("ppo", "fit", tmp_path, "--ckpt_path=last", "--trainer.callbacks=null")
    assert_same_run(tmp_path, alone.folder.path, 1e-6)


def test_a_reward_that_turns_nan_loses_no_checkpoint(job, alone, tmp_path, monkeypatch):
    monkeypatch.setenv("LATE_NAN", str(tmp_path / "spoiled"))
    flags = [*job, "--data.batch_size=4", "--model.reward=tests.rewards:late_nan", "--checkpoint.every_n_steps=2"]
    with pytest.raises(InputError, match=r"The reward is nan for the reply .* to built-in train row"):
        run("ppo", "fit", tmp_path, *flags, "--trainer.callbacks+=tests.watchers.SpoilReward")
    (tmp_path / "spoiled").unlink()
    run("ppo", "fit", tmp_path, "--ckpt_path=last", "--trainer.callbacks=null")
    assert_same_run(tmp_path, alone.folder.path, 1e-6)


def test_a_reward_that_raises_on_one_rank_ends_both_with_its_message(tiny, write_rows, tmp_path):
    path = write_rows([{"prompt": f"Bob {n}", "poisoned": n == 3} for n in range(4)])
    flags = ["--model.name", tiny(depth=2), "--model.reward=tests.rewards:one_row_raises", "--data.path", path]
    flags += ["--data.val_fraction=0", "--data.max_new_tokens=2", "--trainer.devices=2", "--trainer.strategy=ddp"]
    output = launch(command("ppo", "fit", tmp_path / "run", *flags), 2)
    assert "error: The reward one_row_raises raised ZeroDivisionError" in output and "Traceback" not in output


def test_the_reward_sees_only_the_final_answer_and_one_without_any_is_penalised(tuned):
    seen = []
    module = PPO(
        lambda prompts, completions: [seen.append(each) or 1 for each in completions],
        answer_after="it",
        name=str(tuned),
    )
    data = PromptDataModule(module.chat, builtin_sizes=(1, 24, 0), max_new_tokens=12)
    Trainer(accelerator="cpu", logger=False, enable_checkpointing=False).validate(module, data, verbose=False)
    episodes = module.held_out["val"].episodes
    assert seen[24:] == [each.text.split("it")[-1].strip() if "it" in each.text else "" for each in episodes]
    scale = module.objective.fit_scale(episodes)
    paid = {
        (each.finished and "it" in each.text, module.objective.token_rewards(each, scale).sum().item())
        for each in episodes
    }
    assert paid == {(True, 0), (False, -1)}


def test_sft_then_reward_then_ppo_and_its_export_replies(tuned, tmp_path, write_rows):
    path = write_rows([{"instruction": f"Bob {n}", "chosen": "the the rope", "rejected": "rope"} for n in range(20)])
    run("reward", "fit", tmp_path / "reward", "--model.name", tuned, "--data.path", path, "--model.lr=0.01")
    reward = tmp_path / "reward/export"
    flags = ["--data.path", path, "--data.val_fraction=0.3", "--data.max_new_tokens=5", "--model.reward", reward]
    run("ppo", "fit", tmp_path / "ppo", "--model.name", tuned, *flags)
    records = predictions(tmp_path / "ppo")
    rows = [{"instruction": each["prompt"].removeprefix("user: "), "output": each["prediction"]} for each in records]
    run(
        "reward",
        "predict",
        tmp_path / "scored",
        "--model.name",
        reward,
        "--data.path",
        write_rows(rows, "replies.jsonl"),
    )
    rewards = [each["reward"] for each in predictions(tmp_path / "scored")]
    assert [each["reward"] for each in records] == pytest.approx(rewards, abs=1e-4)

    reward.rename(tmp_path / "gone")
    PPORecipe.main(["export", f"--run_dir={tmp_path / 'ppo'}", "--merge=true"])
    for name in ("export", "export-1"):
        run("ppo", "predict", tmp_path / name, "--model.name", tmp_path / "ppo" / name, "--prompt", "Bob 1")
    assert predictions(tmp_path / "export") == predictions(tmp_path / "export-1")
