"""A run on a mixture, from its flags to its export and its resume."""

import json

import pytest

from datamodules import InputError
from tests.runs import assert_same_run, results, run


@pytest.fixture
def flags(tiny, write_rows):
    def write(name, count):
        return write_rows([{"instruction": f"{name} {n}", "output": "salt"} for n in range(count)], f"{name}.jsonl")

    mixture = [f"--data.mix_paths=[{write('old', 30)},{write('sums', 2)}]", "--data.mix_weights=[0.3,0.2]"]
    return [f"--model.name={tiny(depth=2)}", f"--data.path={write('new', 11)}", "--data.max_new_tokens=1", *mixture]


def test_a_run_reports_its_mixture_and_its_export_needs_none_of_those_files(flags, tmp_path, capsys):
    run("sft", "fit", tmp_path / "run", *flags)
    found = results(tmp_path / "run")
    assert [found[f"data/{name}/rows"] for name in ("train", "mix/1", "mix/2", "val")] == [20, 6, 4, 1]
    assert "Mixed into the 20 training rows: 6 (30.0%) from the 30 of" in capsys.readouterr().err
    training = json.loads((tmp_path / "run/export/glassfit.json").read_text())["training"]
    assert training["data"]["mix_paths"] == ["old.jsonl", "sums.jsonl"]
    (tmp_path / "old.jsonl").unlink()
    run("sft", "validate", tmp_path / "again", f"--model.name={tmp_path / 'run/export'}")
    assert results(tmp_path / "again")["val/loss"] == pytest.approx(found["val/loss"], abs=1e-5)


def test_a_run_resumes_only_on_its_own_mixture(flags, tmp_path):
    flags.append("--model.schedule=constant")
    run("sft", "fit", tmp_path / "whole", *flags)
    run("sft", "fit", tmp_path / "cut", *flags, "--trainer.max_steps=1")
    resume = ["sft", "fit", tmp_path / "cut", "--ckpt_path=last", "--trainer.max_steps=3"]
    with pytest.raises(InputError, match="data has changed"):
        run(*resume, f"--data.mix_paths=[{tmp_path}/sums.jsonl,{tmp_path}/old.jsonl]")
    run(*resume)
    assert_same_run(tmp_path / "cut", tmp_path / "whole")
