"""A machine that lets a run down: too little memory, or a disk that takes no more."""

import resource
import shutil
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch

from recipes.runtime.footprint import Footprint
from recipes.runtime.terminal import plain_terminal
from recipes.sft import SFTRecipe
from tests.runs import assert_same_run, command, run

EIGHT_BILLION = Footprint(8e9, 1e9, "full", "adamw", 2)


@pytest.mark.parametrize(
    ("changes", "gigabytes"),
    [
        ({}, 128),
        ({"stage": 1, "ranks": 8}, 44),  # 4 + 12 / 8 bytes a weight, as in the ZeRO paper
        ({"stage": 2, "ranks": 8}, 30),
        ({"stage": 3, "ranks": 8}, 16),
        ({"stage": 2, "ranks": 8, "offloaded": ("optimizer",)}, 16),
        ({"tuning": "lora"}, 16),
        ({"tuning": "qlora"}, 5.5),
    ],
)
def test_the_floor_on_memory_is_the_one_worked_out_on_paper(changes, gigabytes):
    assert replace(EIGHT_BILLION, **changes).per_rank == gigabytes * 1e9


def test_only_what_would_fit_is_suggested():
    sharded = "--trainer.strategy deepspeed_stage_3 on 16 devices"
    assert EIGHT_BILLION.remedies(12e9, separate_memory=True) == ["--model.tuning qlora", sharded]
    assert EIGHT_BILLION.remedies(5e9, separate_memory=False) == []


@pytest.fixture
def job(tiny):
    return ["--model.name", tiny(), "--data.builtin_sizes=[16,0,0]", "--trainer.logger=false"]


def test_fit_warns_of_too_little_memory_before_it_loads(job, tmp_path, capsys, monkeypatch):
    run("sft", "fit", tmp_path / "roomy", *job)
    assert "warning" not in capsys.readouterr().err
    monkeypatch.setattr("recipes.runtime.footprint.total_bytes", lambda *_: 500_000)
    monkeypatch.setattr("modules.backbone.ModelSource.load_weights", None)
    with pytest.raises(TypeError):
        run("sft", "fit", tmp_path / "cramped", *job, "--model.tuning=full")
    assert "at least 1.11 MB on each device, before any activations, and one has 0.5 MB. Try --model.tuning lora" in (
        capsys.readouterr().err
    )


def test_running_out_of_memory_ends_in_one_line(capsys):
    with pytest.raises(SystemExit, match="2"), plain_terminal():
        torch.empty(2**50)
    assert capsys.readouterr().err.startswith("error: Out of memory. Lower")


@contextmanager
def no_file_beyond(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_full_disk_ends_in_one_line_and_the_run_resumes_once_there_is_room(job, tmp_path, capsys):
    flags, folder = [*job, "--model.schedule=constant", "--model.warmup=0"], tmp_path / "run"
    run("sft", "fit", tmp_path / "whole", *flags)
    run("sft", "fit", folder, *flags, "--trainer.max_steps=1")
    shutil.rmtree(folder / "export")
    further = command("sft", "fit", folder, "--ckpt_path=last", "--trainer.max_steps=-1")[1:]
    for arguments, file in ((further, "checkpoints/last.ckpt"), (["export", f"--run_dir={folder}"], "export")):
        with pytest.raises(SystemExit, match="2"), no_file_beyond(30_000):
            SFTRecipe.main(arguments)
        assert f"error: Cannot write {folder / file}: File too large." in capsys.readouterr().err.splitlines()[-1]
    assert not list(folder.rglob("*.partial"))
    SFTRecipe.main(further)
    assert_same_run(folder, tmp_path / "whole", tolerance=0)
