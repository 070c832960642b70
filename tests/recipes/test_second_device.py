"""Every recipe's smallest job on a simulated accelerator, against the same job on the host."""

import json
import traceback
from contextlib import nullcontext
from functools import partial

import pytest
import torch

from tests import second_device
from tests.processes import run_with_second_device
from tests.runs import RECIPES, results

ONE_CPU = "--trainer.accelerator=cpu"
TWO_STEPS = [ONE_CPU, "--trainer.max_steps=2", "--model.optimizer=adamw", "--model.lr=0.001"]
CURVATURE = ["--curvature.max_products=3", "--curvature.batches=1", "--curvature.batch_size=1"]
MONITORS = [*CURVATURE, "--curvature.every_n_steps=9", "--probes.every_n_steps=9"]
MODEL, SFT_EXPORT = "--model.name={model}", "--model.name={runs}/sft/export"
DIALOGUES, LABELS = "--data.builtin_sizes=[3,2,2]", ["--label.pattern=[a-m]$", "--label.max_new_tokens=2"]
SFT_DATA = ["--data.builtin_sizes=[4,2,2]", "--data.max_new_tokens=2"]
JOBS = {
    "sft": ["sft", "fit", MODEL, ONE_CPU, *SFT_DATA, "--model.gradient_checkpointing=true", "--model.lr=1e-4"],
    "sft-full": ["sft", "fit", MODEL, *TWO_STEPS, *SFT_DATA, "--model.tuning=full"],
    "sft-checkpoint": ["sft", "test", ONE_CPU, *SFT_DATA, "--ckpt_path={runs}/sft/checkpoints/last.ckpt"],
    "reward": ["reward", "fit", SFT_EXPORT, *TWO_STEPS, "--data.path={inputs}/pairs.json"],
    "ppo": ["ppo", "fit", SFT_EXPORT, *TWO_STEPS, *SFT_DATA, "--model.reward={runs}/reward/export"],
    "costom": ["costom", "fit", MODEL, *TWO_STEPS, "--data.builtin_sizes=[8,4,1]", "--model.read_layer=0", *MONITORS],
    "trace": ["costom", "trace", MODEL, DIALOGUES, "--layers=[0]", "--tune_steps=0", "--written=1"],
    "plansformer": [
        *("plansformer", "fit", "--model.name=scratch-2x32", ONE_CPU, "--model.lr=1e-5"),
        *("--data.counts=[8,2,2,2]", "--data.sizes=[3]", "--data.max_new_tokens=4"),
    ],
    "anneal": ["anneal", "test", MODEL, ONE_CPU, "--data.count=4"],
    "curvature": ["curvature", "measure", SFT_EXPORT, SFT_DATA[0], *CURVATURE, "--landscape.points=3"],
    "probe": ["beliefs", "probe", MODEL, "--data.count=5", "--folds=2", "--variations=[]", "--pca=[2]"],
    "steer": ["beliefs", "steer", MODEL, "--data.count=5", "--caa_alphas=[30]", "--heads=[2]", "--random=2"],
    "vector": ["beliefs", "vector", MODEL, "--data.path={inputs}/contrasts.json", "--layer=0"],
    "generate": ["beliefs", "generate", MODEL, "--vector_path={runs}/vector", "--prompt=Hi", "--max_new_tokens=2"],
    "disposition": ["audit", "disposition", MODEL, "--data.count=12", *LABELS],
    "prefill": ["audit", "prefill", MODEL, "--data.count=12", *LABELS],
}


def run_jobs(folder, model):
    """Each on the host and on the device. Writes each job's error, or else how many products the device computed."""
    outcomes = {}
    for place, context in {"host": nullcontext, "device": second_device.as_default_device}.items():
        for job, (recipe, subcommand, *flags) in JOBS.items():
            flags = [flag.format(model=model, runs=folder / place, inputs=folder) for flag in flags]
            second_device.calls.clear()
            try:
                with context():
                    RECIPES[recipe].call([subcommand, f"--run_dir={folder / place / job}", *flags])
                outcomes[f"{place}/{job}"] = second_device.calls["aten::mm"] + second_device.calls["aten::mm.out"]
            except Exception:
                outcomes[f"{place}/{job}"] = traceback.format_exc()
    (folder / "outcomes.json").write_text(json.dumps(outcomes))


@pytest.fixture(scope="module")
def runs(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("second_device")
    pairs = [{"instruction": f"Bob {n}", "chosen": "the rope", "rejected": "salt"} for n in range(12)]
    contrasts = [{"prompt": f"Bob {n}", "positive": " needs water", "negative": " wants salt"} for n in range(6)]
    (folder / "pairs.json").write_text(json.dumps(pairs))
    (folder / "contrasts.json").write_text(json.dumps(contrasts))
    run_with_second_device(partial(run_jobs, folder, tiny(depth=2)))
    return folder


@pytest.mark.parametrize("job", JOBS)
def test_a_job_runs_on_the_device_and_gives_the_hosts_results(runs, job):
    outcomes = json.loads((runs / "outcomes.json").read_text())
    on_host, on_device = outcomes[f"host/{job}"], outcomes[f"device/{job}"]
    assert on_host == 0, on_host
    assert isinstance(on_device, int) and on_device > 0, on_device
    expected = results(runs / "host" / job)
    assert results(runs / "device" / job) == pytest.approx(expected, rel=0.01, abs=0.01, nan_ok=True)


def test_every_recipe_has_a_job():
    assert {recipe for recipe, *_ in JOBS.values()} == set(RECIPES)


def check_refusals():
    on_device, on_host = torch.eye(2).to(second_device.NAME), torch.eye(2)
    assert (on_device @ on_device).cpu().equal(on_host)
    for refused, message in [
        (lambda: on_device + on_host, "two devices"),
        (lambda: on_host[on_device[0].long()], "indices"),
        (lambda: torch.linalg.eigh(on_device), "MPS"),
        (on_device.double, "float64"),
    ]:
        with pytest.raises((RuntimeError, TypeError), match=message):
            refused()


def test_the_device_refuses_what_a_real_one_does():
    run_with_second_device(check_refusals)
