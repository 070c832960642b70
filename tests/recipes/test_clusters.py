"""What a cluster's launchers, disks and DeepSpeed files can do to a run."""

import json
from types import SimpleNamespace

import pytest
import torch

from datamodules import InputError
from modules import SFT
from recipes.runtime.footprint import memory_warning
from recipes.runtime.zero import ZeRO
from tests.processes import run_on_two_ranks
from tests.runs import command, run, series, weights, zero_config

pytest.importorskip("deepspeed")


def test_deepspeed_refuses_gpus_picked_by_index():
    trainer = SimpleNamespace(accumulate_grad_batches=1, world_size=2, gradient_clip_val=1.0, precision="32-true")

    def settle(*indices):
        devices = [torch.device("cuda", index) for index in indices]
        ZeRO(on_cpu=True, stage=3, parallel_devices=devices).settle(trainer, batch_size=1)

    settle(0, 1)
    with pytest.raises(InputError, match=r"CUDA_VISIBLE_DEVICES=2,3, and pass --trainer\.devices 2"):
        settle(2, 3)


def test_a_partial_offload_is_refused_before_anything_is_written(tiny, tmp_path):
    strategy = zero_config(tmp_path, 3, offload_optimizer={"device": "cpu", "ratio": 0.5})
    with pytest.raises(InputError, match=r"offload_optimizer\.ratio below 1"):
        run("sft", "fit", tmp_path / "run", "--model.name", tiny(), "--data.builtin_sizes=[4,0,0]", strategy)
    assert not (tmp_path / "run").exists()


def test_exporting_the_best_step_without_a_shared_disk_is_refused_before_the_first(tiny, tmp_path):
    flags = ["--model.name", tiny(depth=2), "--data.builtin_sizes=[4,2,0]", "--checkpoint.export=best"]
    output = run_on_two_ranks([command("sft", "fit", tmp_path / "node-{rank}", *flags)], status=2)
    assert "Rank 1 cannot see the first rank's run folder" in output
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.parametrize(
    ("variables", "tuning", "warned"),
    [
        ({"TORCHELASTIC_RUN_ID": "1"}, "full", True),
        ({"CROSS_RANK": "0"}, "full", True),
        ({"TORCHELASTIC_RUN_ID": "1", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "900"}, "full", False),
        ({"TORCHELASTIC_RUN_ID": "1"}, "lora", False),
        ({}, "full", False),
    ],
)
def test_a_checkpoint_too_large_for_the_launchers_wait_is_announced(tiny, monkeypatch, variables, tuning, warned):
    module = SFT(name=tiny(), tuning=tuning, optimizer="adamw")
    counted = module.source.count_parameters()
    monkeypatch.setattr(module.source, "count_parameters", lambda: (8 * 10**9, *counted[1:]))
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    strategy = SimpleNamespace(root_device=torch.device("cpu"))
    trainer = SimpleNamespace(precision="bf16-mixed", strategy=strategy, num_devices=1)
    assert ("30 s to write a checkpoint of 96.0 GB" in (memory_warning(module, trainer) or "")) == warned


def test_one_rank_out_of_memory_in_a_monitor_costs_only_that_measurement(tiny, write_rows, tmp_path):
    job = ["--model.name", tiny(depth=2), "--data.builtin_sizes=[4,2,0]", "--data.batch_size=1"]
    job += ["--data.max_new_tokens=1", "--trainer.strategy=deepspeed_stage_2"]
    labelled = write_rows({"text": f"rope {n}", "label": n % 2} for n in range(24))
    monitors = [f"--data.probe_path={labelled}", "--probes.every_n_steps=1", "--curvature.every_n_steps=1"]
    monitors += ["--curvature.batch_size=1", "--curvature.max_products=3"]
    monitors.append(f"--trainer.callbacks={json.dumps([{'class_path': 'tests.watchers.LastRankCannotMeasure'}])}")
    output = run_on_two_ranks(
        [command("sft", "fit", tmp_path / "plain", *job), command("sft", "fit", tmp_path / "watched", *job, *monitors)]
    )
    assert output.count("at step 1 failed: it ran out of memory") == 2
    assert set(series(tmp_path / "watched", "curvature/lambda_max")) == {0, 2}
    assert set(series(tmp_path / "watched", "probes/failed")) == {1}
    torch.testing.assert_close(weights(tmp_path / "watched"), weights(tmp_path / "plain"), rtol=0, atol=0)
