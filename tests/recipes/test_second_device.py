"""Every recipe's smallest job on a simulated accelerator, against the same job on the host."""

import json
import traceback
from contextlib import nullcontext
from functools import partial
from typing import ClassVar
from unittest.mock import patch

import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from lightning import Callback
from lightning.pytorch.utilities import move_data_to_device

from datamodules.batching import Packer
from datamodules.probing import ProbeSet
from datamodules.text.batches import pack_prompts
from gpu_checks.jobs import JOBS, job_command, write_inputs
from modules.backbone import ModelSource, Sampler, generate
from modules.backbone.rounding import MAX_GRADIENT_ERROR, bf16_gradient_error
from modules.backbone.subject import Subject
from modules.probing import probe_layers
from modules.probing.features import Features
from modules.probing.states import read_states
from modules.steering.learning import Contrast
from modules.steering.vector import Steering
from tests import second_device
from tests.processes import run_with_second_device
from tests.runs import RECIPES, UNWATCHED, results, run


def run_jobs(folder, model):
    """Each on the host and on the device. Writes each job's error, or else how many products the device computed."""
    outcomes = {}
    for place, context in {"host": nullcontext, "device": second_device.as_default_device}.items():
        for job in JOBS:
            recipe, subcommand, *flags = job_command(job, model, folder, folder / place)
            flags += ["--trainer.accelerator=cpu"] if subcommand in ("fit", "test") else []
            flags += ["--cpu_bf16=false"] if recipe in ("dpo", "grpo") else []  # the device has no autocast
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
    assert {recipe for recipe, *_ in JOBS.values()} == RECIPES.keys() - {"compare"}  # which runs no model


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


def check_split_model(name):
    """The first block on the device and the rest on the host, under the hooks that a device map installs."""
    whole, split = Subject(name, device="cpu"), Subject(name, device="cpu")
    whole.configure_model()
    split.configure_model()
    model, device = split.backbone.model, torch.device(second_device.NAME, 0)
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0"], device)
    places |= dict.fromkeys(["model.layers.1", "model.norm", "lm_head"], torch.device("cpu"))
    for part, place in places.items():
        add_hook_to_module(model.get_submodule(part).to(place), AlignDevicesHook(place))
    add_hook_to_module(model, AlignDevicesHook(device, io_same_device=True))

    texts = [[*range(10, 20)], [*range(10, 15), 40, 41]]
    steering = Steering({0: torch.ones(32), 1: torch.ones(32)}, name, name)
    for steer in (None, steering.on):
        assert split.write(texts, 3, steer) == whole.write(texts, 3, steer)
    torch.testing.assert_close(Contrast.read(split, texts, [0, 1]).states, Contrast.read(whole, texts, [0, 1]).states)
    probe_set = ProbeSet(texts)
    torch.testing.assert_close(read_states(split, probe_set).cpu(), read_states(whole, probe_set))


def test_a_model_split_over_two_devices_reads_and_writes_as_on_one(tiny):
    run_with_second_device(partial(check_split_model, tiny(depth=2)))


def check_gradient_error(names):
    for source in map(ModelSource, names):
        assert 0 < bf16_gradient_error(source, torch.device(second_device.NAME, 0)) < MAX_GRADIENT_ERROR


def test_the_precision_check_runs_on_the_device_from_weights_on_the_host(tiny):
    run_with_second_device(partial(check_gradient_error, [tiny(family, 2) for family in ("llama", "gpt2", "gemma2")]))


def check_waits_in_decoding(name):
    subject = Subject(name, device="cpu")
    subject.configure_model()
    backbone = subject.backbone.to(second_device.NAME)
    waits = []
    for longest in (3, 9):
        batch = pack_prompts(Packer(), [([10, 11, 12], longest), ([10, 11, 13], longest - 1), ([14], 2)])
        batch = move_data_to_device(batch, torch.device(second_device.NAME, 0))
        second_device.calls.clear()
        sampler = Sampler("abc", longest, 1.0, batch.tips.device)
        generate(backbone, batch.rows, batch.tips, batch.limits, (), choose=sampler)
        waits.append(second_device.count_waits())
    assert waits[1] - waits[0] == 9 - 3


def test_a_decoding_step_waits_for_the_device_once(tiny):
    run_with_second_device(partial(check_waits_in_decoding, tiny(depth=2)))


class CountWaits(Callback):
    """Notes how often the host has waited for the device, at the start of each optimiser step."""

    counts: ClassVar = []

    def on_train_batch_start(self, trainer, module, batch, index):
        if index % trainer.accumulate_grad_batches == 0:
            self.counts.append(second_device.count_waits())


def check_waits_in_training(folder, model):
    sampling = ["--model.reward=tests.rewards:spaces", "--data.max_new_tokens=2", "--data.minibatches=4"]
    recipes = {"sft": [], "reward": [], "dpo": [], "costom": UNWATCHED, "ppo": sampling, "grpo": sampling}
    for recipe, flags in recipes.items():
        CountWaits.counts.clear()
        sizes = ["--data.builtin_sizes=[16,0,0]", "--data.batch_size=2", "--trainer.accumulate_grad_batches=2"]
        watching = [f"--trainer.callbacks+={__name__}.CountWaits", "--trainer.max_steps=4", "--cpu_bf16=false"]
        with second_device.as_default_device():
            run(recipe, "fit", folder / recipe, f"--model.name={model}", *sizes, *watching, *flags)
        _, second, third, fourth = CountWaits.counts  # in the first, PPO and GRPO sample their round
        assert (third - second, fourth - third) == (1, 1), recipe


def test_a_training_step_waits_for_the_device_once(tiny, tmp_path):
    run_with_second_device(partial(check_waits_in_training, tmp_path, tiny(depth=2)))


def check_probes_without_room(name):
    subject = Subject(name, device="cpu")
    subject.configure_model()
    data = ProbeSet([[10 + n % 2, 20 + n, 30] for n in range(24)], {"odd": [n % 2 for n in range(24)]})
    expected = probe_layers(subject, data, pca=[2], tolerance=1e-4)
    subject.backbone.to(second_device.NAME)
    spying = patch.object(Features, "of", wraps=Features.of)
    with patch("modules.probing.states.free_bytes", lambda device: 1000), spying as spy:
        assert read_states(subject, data, keep_on="either").is_cpu
        found = probe_layers(subject, data, pca=[2], tolerance=1e-4)
    fitted = [(len(call.args[0]), call.args[0].is_sim) for call in spy.call_args_list]
    assert fitted == [(1, True)] * 2 * 4  # the probes and their control, on each of four layers
    assert found.results == pytest.approx(expected.results, abs=1e-3)
    with patch("modules.probing.states.free_bytes", lambda device: 10**9):
        assert read_states(subject, data, keep_on="either").is_sim


def test_states_that_do_not_fit_stay_on_the_host_and_are_fitted_on_the_device_a_layer_at_a_time(tiny):
    run_with_second_device(partial(check_probes_without_room, tiny()))
