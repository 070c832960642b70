"""Every recipe's smallest job on a simulated accelerator, against the same job on the host."""

import json
import traceback
from contextlib import nullcontext
from functools import partial

import pytest
import torch

from gpu_checks.jobs import JOBS, job_command, write_inputs
from tests import second_device
from tests.processes import run_with_second_device
from tests.runs import RECIPES, results


def run_jobs(folder, model):
    """Each on the host and on the device. Writes each job's error, or else how many products the device computed."""
    outcomes = {}
    for place, context in {"host": nullcontext, "device": second_device.as_default_device}.items():
        for job in JOBS:
            recipe, subcommand, *flags = job_command(job, model, folder, folder / place)
            flags += ["--trainer.accelerator=cpu"] if subcommand in ("fit", "test") else []
            second_device.calls.clear()
            try:
                with context():
                    RECIPES[recipe].call([subcommand, *flags])
                outcomes[f"{place}/{job}"] = second_device.calls["aten::mm"] + second_device.calls["aten::mm.out"]
            except Exception:
                outcomes[f"{place}/{job}"] = traceback.format_exc()
    (folder / "outcomes.json").write_text(json.dumps(outcomes))


@pytest.fixture(scope="module")
def runs(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("second_device")
    write_inputs(folder)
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
