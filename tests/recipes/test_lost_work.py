"""What could cost a run its work: a second process, a failing monitor, test or export, and further training."""

import functools
import json

import pytest
import torch
from lightning import Callback

from callbacks import HessianMonitor, LayerProbes
from datamodules import InputError
from modules.sft import SFT
from recipes.runtime.run_folder import RunFolder
from recipes.sft import SFTRecipe
from tests.runs import assert_same_run, command, results, run, series, weights


@pytest.fixture(scope="module")
def job(tiny):
    """One epoch of four steps."""
    flags = ["--model.name", tiny(depth=1), "--data.builtin_sizes=[8,2,2]", "--data.batch_size=2"]
    return [*flags, "--data.max_new_tokens=1", "--model.lr=0.01", "--model.lora_dropout=0.2"]


@pytest.fixture(scope="module")
def unbroken(job, tmp_path_factory):
    return run("sft", "fit", tmp_path_factory.mktemp("unbroken"), *job).folder.path


def run_out_of_memory(*_):
    torch.empty(2**50)


def test_a_second_fit_in_a_folder_that_is_in_use_is_refused(job, unbroken, tmp_path, monkeypatch):
    refused = []

    def start_others(callback, trainer, module):
        monkeypatch.undo()
        for flags in (job, ["--ckpt_path=last"]):
            with torch.random.fork_rng(), pytest.raises(InputError, match="Another process is running") as error:
                run("sft", "fit", tmp_path, *flags)
            refused.append(error)

    monkeypatch.setattr(Callback, "on_train_end", start_others)
    run("sft", "fit", tmp_path, *job)
    assert len(refused) == 2
    assert_same_run(tmp_path, unbroken, tolerance=0)
    assert not RunFolder(tmp_path).in_use


def test_of_two_fits_started_together_the_later_is_refused_although_the_first_has_ended(job, tmp_path, monkeypatch):
    def let_the_other_finish(recipe):
        monkeypatch.undo()
        run("sft", "fit", tmp_path, *job, "--trainer.max_steps=1")

    monkeypatch.setattr(SFTRecipe, "before_fit", let_the_other_finish, raising=False)
    with pytest.raises(InputError, match="not an empty folder"):
        run("sft", "fit", tmp_path, *job)
    assert list(series(tmp_path)) == [0]


@pytest.mark.filterwarnings("ignore:The curvature measurement")
@pytest.mark.parametrize("failing_step", [2, 4])
def test_a_monitor_that_runs_out_of_memory_costs_that_measurement(job, unbroken, tmp_path, monkeypatch, failing_step):
    def measure(monitor, host, measure=HessianMonitor.measure):
        return run_out_of_memory() if host.step == failing_step else measure(monitor, host)

    monkeypatch.setattr(HessianMonitor, "measure", measure)
    run("sft", "fit", tmp_path, *job, "--curvature.every_n_steps=2", "--curvature.tolerance=0.3")
    torch.testing.assert_close(weights(tmp_path), weights(unbroken), rtol=0, atol=0)
    assert set(series(tmp_path, "curvature/lambda_max")) == {0, 2, 4} - {failing_step}
    assert results(tmp_path)["curvature/failed"] == 1
    assert ("curvature/lambda_max" in results(tmp_path)) == (failing_step != 4)
    assert "it ran out of memory" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.filterwarnings("ignore:The probes measurement")
def test_probes_of_earlier_weights_are_not_saved_when_the_last_fail(job, write_rows, tmp_path, monkeypatch):
    def measure(probes, host, measure=LayerProbes.measure):
        return {}["layer"] if host.step else measure(probes, host)

    monkeypatch.setattr(LayerProbes, "measure", measure)
    labelled = write_rows({"text": f"rope {n}", "label": n % 2} for n in range(24))
    run("sft", "fit", tmp_path / "run", *job, "--data.probe_path", labelled)
    assert list(series(tmp_path / "run", "probes/label/n")) == [0]
    assert not (tmp_path / "run/probes.safetensors").exists()
    assert [key for key in results(tmp_path / "run") if key.startswith("probes/")] == ["probes/failed"]


@pytest.mark.parametrize("failing", ["validation_step", "export", "test_step"])
def test_a_failure_after_the_last_step_gives_the_command_that_goes_on(job, unbroken, tmp_path, capsys, failing):
    work = getattr(SFT, failing)

    @functools.wraps(work)
    def fail(module, *arguments):
        return run_out_of_memory() if module.global_step else work(module, *arguments)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match="2"):
        patch.setattr(SFT, failing, fail)
        SFTRecipe.main(command("sft", "fit", tmp_path, *job)[1:])
    advice = capsys.readouterr().err.splitlines()[-1]
    assert "weights of step 4 are safe" in advice
    SFTRecipe.main(advice.partition("python -m recipes.sft ")[2].split())
    assert_same_run(tmp_path, unbroken, tolerance=0)


def test_training_further_keeps_the_export_and_says_what_the_schedule_does(job, unbroken, tmp_path, capsys):
    run("sft", "fit", tmp_path, *job)
    run("sft", "fit", tmp_path, "--ckpt_path=last")
    assert "Nothing is left to train" in capsys.readouterr().err
    assert not list(tmp_path.glob("export-*"))
    run("sft", "fit", tmp_path, "--ckpt_path=last", "--trainer.max_epochs=3")
    said = capsys.readouterr().err
    assert "schedule of 12 steps, so it moves from 0% to 67% of its peak" in said
    assert "Nothing is left" not in said
    torch.testing.assert_close(weights(tmp_path, "export-step-4"), weights(unbroken), rtol=0, atol=0)
    assert json.loads((tmp_path / "export/glassfit.json").read_text())["training"]["step"] == 12


def test_the_latest_checkpoints_are_kept_by_step_and_resume(job, unbroken, tmp_path):
    run("sft", "fit", tmp_path / "run", *job, "--checkpoint.every_n_steps=1", "--checkpoint.keep=2")
    kept = tmp_path / "run/checkpoints"
    assert sorted(path.name for path in kept.iterdir()) == ["last.ckpt", "step-3.ckpt", "step-4.ckpt"]
    run("sft", "fit", tmp_path / "branch", f"--ckpt_path={kept / 'step-3.ckpt'}")
    torch.testing.assert_close(weights(tmp_path / "branch"), weights(unbroken), rtol=0, atol=0)
