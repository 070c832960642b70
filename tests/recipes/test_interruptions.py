"""Runs that are killed, stopped or moved, against unbroken ones."""

import json
import shutil
import signal
from itertools import product

import pytest
import torch

from datamodules import InputError
from tests.processes import TORCHRUN, finish, free_port, launch, run_on_two_ranks, start
from tests.runs import assert_same_run, command, results, run, series, uneven_files, weights, zero_config

pytest.importorskip("deepspeed")

NOISY = ["--model.lora_dropout=0.2", "--data.num_workers=1"]
TWO_RANKS = ["--trainer.devices=2", "--data.batch_size=1"]


@pytest.fixture(scope="module")
def job(tiny, tmp_path_factory):
    """Two epochs of 4 steps, each step in two batches."""
    data = uneven_files(tmp_path_factory.mktemp("data"))
    flags = ["--model.name", tiny(depth=2), "--model.lr=0.003", "--data.max_new_tokens=2", "--trainer.max_epochs=2"]
    return [*data, *flags, "--data.batch_size=2", "--trainer.accumulate_grad_batches=2"]


@pytest.fixture(scope="module")
def unbroken(job, tmp_path_factory):
    return run("sft", "fit", tmp_path_factory.mktemp("unbroken"), *job).folder.path


def signalled(name, step, saving=False):
    arguments = {"class_path": "tests.watchers.Signal", "init_args": {"name": name, "step": step, "saving": saving}}
    return f"--trainer.callbacks={json.dumps([arguments])}"


def fit(folder, *flags, status):
    return launch(command("sft", "fit", folder, *flags), status)


def saved_step(folder):
    return torch.load(folder / "checkpoints/last.ckpt", weights_only=True)["global_step"]


CARRY_ON = ["--ckpt_path=last", "--trainer.callbacks=null"]


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_a_run_killed_in_mid_epoch_and_again_while_saving_ends_as_an_unbroken_one(job, tmp_path, stage):
    flags = [*job, *NOISY, "--checkpoint.every_n_steps=2"]
    flags += [*TWO_RANKS, zero_config(tmp_path, stage)] if stage else []
    broken, whole = tmp_path / "broken", tmp_path / "whole"
    kills = {2: [*flags, signalled("SIGKILL", 3)], 4: ["--ckpt_path=last", signalled("SIGKILL", 6, saving=True)]}
    for step, own in kills.items():
        killed = command("sft", "fit", broken, *own)
        run_on_two_ranks([killed], -signal.SIGKILL) if stage else launch(killed, -signal.SIGKILL)
        assert saved_step(broken) == step
    assert (broken / "checkpoints/.last.ckpt.partial").exists()

    rest = [("sft", "fit", broken, *CARRY_ON), ("sft", "fit", whole, *flags)]
    if stage:
        run_on_two_ranks([command(*each) for each in rest])
    else:
        for each in rest:
            run(*each)
    assert_same_run(broken, whole, tolerance=0)
    assert [path.name for path in (broken / "checkpoints").iterdir()] == ["last.ckpt"]


@pytest.fixture(scope="module")
def terminated(job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("terminated")
    flags = [*job, *TWO_RANKS, "--data.num_workers=1", zero_config(folder, 3), signalled("SIGTERM", 1)]
    return folder / "run", fit(folder / "run", *flags, status=128 + signal.SIGTERM)


def test_sigterm_finishes_the_step_saves_and_says_how_to_resume(terminated):
    folder, output = terminated
    assert saved_step(folder) == 2
    assert output.count(f"fit --run_dir {folder} --ckpt_path last") == 1
    assert "Traceback" not in output


def test_ctrl_c_saves_too(job, unbroken, tmp_path):
    output = fit(tmp_path, *job, "--data.num_workers=1", signalled("SIGINT", 1), status=128 + signal.SIGINT)
    assert "Saved step 2 on SIGINT" in output
    assert "Traceback" not in output
    run("sft", "fit", tmp_path, *CARRY_ON)
    assert_same_run(tmp_path, unbroken, tolerance=0)


def test_a_rank_that_dies_ends_the_run_in_one_line_with_its_checkpoint(job, tmp_path):
    dying = json.dumps([{"class_path": "tests.watchers.LastRankDies", "init_args": {"step": 3}}])
    flags = [*TWO_RANKS, zero_config(tmp_path, 2), "--checkpoint.every_n_steps=2", f"--trainer.callbacks={dying}"]
    output = fit(tmp_path / "run", *job, *flags, status=2)
    assert "error: Another rank has ended" in output
    assert "Traceback" not in output
    assert saved_step(tmp_path / "run") == 2


def test_one_process_resumes_from_two_sharded_ranks(terminated, unbroken, tmp_path, capsys):
    folder = shutil.copytree(terminated[0], tmp_path / "run")
    run("sft", "fit", folder, *CARRY_ON, "--trainer.devices=1", "--trainer.strategy=auto")
    assert "with the optimiser's state" in (said := capsys.readouterr().err)
    assert "1 x 1 x 4" in said
    assert_same_run(folder, unbroken)


def test_two_sharded_ranks_resume_from_one_process(job, tmp_path):
    tolerances, further, commands = {"adamw": 1e-4, "muon": 2e-3}, [*CARRY_ON, "--trainer.max_steps=-1"], []
    for name in tolerances:
        flags = [*job, f"--model.optimizer={name}", "--model.schedule=constant", "--data.max_new_tokens=1"]
        run("sft", "fit", tmp_path / name, *flags)
        run("sft", "fit", tmp_path / f"{name}2", *flags, "--trainer.max_steps=3")
        shutil.copytree(tmp_path / f"{name}2", tmp_path / f"{name}3")
        commands += [command("sft", "fit", tmp_path / f"{name}{n}", *further, zero_config(tmp_path, n)) for n in (2, 3)]
    run_on_two_ranks(commands)
    for (name, tolerance), n in product(tolerances.items(), (2, 3)):
        torch.testing.assert_close(weights(tmp_path / f"{name}{n}"), weights(tmp_path / name), rtol=0, atol=tolerance)


def test_ranks_that_cannot_share_the_global_batch_are_refused(terminated):
    with pytest.raises(InputError, match="4 examples a step, which 3 ranks cannot share"):
        run("sft", "fit", terminated[0], *CARRY_ON, "--trainer.devices=3", "--trainer.strategy=ddp")


def test_a_run_that_ended_before_saving_starts_over(unbroken, tmp_path, capsys):
    for name in ("config.yaml", "run.json", "metrics.csv"):
        shutil.copy(unbroken / name, tmp_path)
    run("sft", "fit", tmp_path, "--ckpt_path=last")
    assert "starts over" in capsys.readouterr().err
    assert_same_run(tmp_path, unbroken, tolerance=0)


def test_patience_stops_a_run_for_good_and_the_best_is_exported(job, tmp_path, capsys):
    flags = [*job, "--model.lr=0.3", "--trainer.max_epochs=30", "--checkpoint.patience=2", "--checkpoint.export=best"]
    run("sft", "fit", tmp_path / "run", *flags)
    losses, exported = list(series(tmp_path / "run", "val/loss").values()), weights(tmp_path / "run")
    assert losses.index(min(losses)) == len(losses) - 3 < 27
    assert f"Stopped early at step {4 * len(losses)}" in capsys.readouterr().out
    run(
        "sft",
        "validate",
        tmp_path / "again",
        f"--config={tmp_path}/run/config.yaml",
        "--model.name",
        tmp_path / "run/export",
    )
    assert results(tmp_path / "again")["val/loss"] == results(tmp_path / "run")["val/loss"] == min(losses)
    run("sft", "fit", tmp_path / "run", "--ckpt_path=last")
    assert list(series(tmp_path / "run", "val/loss").values()) == losses
    torch.testing.assert_close(weights(tmp_path / "run"), exported, rtol=0, atol=0)


@pytest.mark.parametrize("ranks", [[], [*TWO_RANKS, "--trainer.strategy=deepspeed_stage_2"]])
def test_a_loss_that_stops_being_finite_leaves_the_last_good_checkpoint(job, tmp_path, ranks):
    poison = json.dumps([{"class_path": "tests.watchers.Poison", "init_args": {"step": 2}}])
    flags = [*job, *ranks, "--checkpoint.every_n_steps=1", f"--trainer.callbacks={poison}"]
    output = fit(tmp_path, *flags, status=2)
    assert output.count("at step 3 is not finite") == 1
    assert "Traceback" not in output
    stored = torch.load(tmp_path / "checkpoints/last.ckpt", weights_only=True)
    assert stored["global_step"] == 2
    assert all(weight.isfinite().all() for weight in stored["state_dict"].values())
    assert not (tmp_path / "export").exists()


@pytest.mark.parametrize("launcher", ["torchrun", "deepspeed", "slurm"])
def test_two_nodes_on_loopback_train_together(job, unbroken, tmp_path, launcher):
    _, *arguments = command("sft", "fit", tmp_path / "run", *job, "--data.batch_size=1")
    program, port = ["recipes.sft", *arguments, "--trainer.strategy=deepspeed_stage_2"], free_port()

    def node(rank):
        if launcher == "torchrun":
            return start(*TORCHRUN, f"--master-port={port}", "--nnodes=2", f"--node-rank={rank}", "-m", *program)
        if launcher == "deepspeed":  # what the launcher runs on each node, over ssh
            world = "eyJhIjogWzBdLCAiYiI6IFswXX0="  # {"a": [0], "b": [0]}
            place = [f"--world_info={world}", f"--node_rank={rank}", "--master_addr=127.0.0.1", f"--master_port={port}"]
            return start("-m", "deepspeed.launcher.launch", *place, "--module", *program)
        task = {
            "NTASKS": 2,
            "STEP_NUM_TASKS": 2,
            "NNODES": 2,
            "NTASKS_PER_NODE": 1,
            "PROCID": rank,
            "NODEID": rank,
            "LOCALID": 0,
            "JOB_ID": 1,
        }
        variables = {f"SLURM_{name}": str(value) for name, value in task.items()}  # as srun sets them
        return start("-m", *program, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), **variables)

    first, second = map(finish, [node(0), node(1)])
    assert "Report: " in first
    assert "Report: " not in second
    assert "site-packages" not in first + second
    assert_same_run(tmp_path / "run", unbroken)
