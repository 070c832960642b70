"""What the released glassfit stored, made here by its own code from the repository's history, opens whole."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch

from datamodules import InputError
from recipes.anneal import AnnealRecipe
from recipes.beliefs import BeliefsRecipe
from recipes.costom import CoSToMRecipe
from recipes.sft import SFTRecipe
from tests.runs import ROOT, UNWATCHED, predictions, results, run, weights, write_problems

RELEASE = "426cd4e"
DRIVER = """
import json, sys, subprocess
from tests.runs import RECIPES
subprocess.call = lambda command, **_: RECIPES[command[2].removeprefix("recipes.")].call(command[3:])
for recipe, *arguments in json.loads(sys.argv[1]):
    RECIPES[recipe].call(arguments)
"""
ANNEALING = ["--arms=[rlhf]", "--data.builtin_size=8", "--trainer.accelerator=cpu", "--ppo.data.max_new_tokens=3"]
ANNEALING += ["--test.data.count=4", "--landscape.points=0", "--curvature.tolerance=0.3"]
ASKED = [{"question": "What does Ana want?", "answer": "rope", "choices": ["rope", "salt"]}]


def write(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def describe_jobs(folder, model):
    """Each job's recipe and flags. All split a file of their own, and take four steps or more."""
    rows = [{"prompt": f"ask {n}", "completion": f"reply {n}"} for n in range(20)]
    pairs = [{side: f"\n\nHuman: ask {n}\n\nAssistant: {side}" for side in ("chosen", "rejected")} for n in range(20)]
    dialogues = [
        {"dialogue": [f"Ana: I need {n}.", "Bo: Yes.", "Ana: Hm.", "Bo: So."], "questions": ASKED} for n in range(20)
    ]
    (folder / "table").mkdir()
    (folder / "table/train.csv").write_text("id,text\n" + "".join(f"{n},rope {n}\n" for n in range(20)))
    text = [f"--model.name={model}", "--data.batch_size=3"]
    own_rows = [f"--data.path={write(folder / 'rows.jsonl', rows)}", "--data.max_new_tokens=2"]
    planning = [
        "--data.source=pddl",
        f"--data.path={write_problems(folder / 'problems', 6)}",
        "--data.counts=[64,2,0,0]",
    ]
    return {
        "sft": ["sft", *text, *own_rows, "--data.test_fraction=0.2"],
        "builtin": ["sft", *text, "--data.builtin_sizes=[12,2,2]", "--data.max_new_tokens=2"],
        "folder": ["sft", *text, f"--data.path={folder / 'table'}"],
        "reward": ["reward", *text, f"--data.path={write(folder / 'pairs.jsonl', pairs)}"],
        "ppo": ["ppo", f"--model.name={folder / 'sft-whole/export'}", *own_rows, "--model.reward=tests.rewards:spaces"],
        "costom": ["costom", *text, "--data.source=jsonl", f"--data.path={write(folder / 'talk.jsonl', dialogues)}"],
        "plansformer": ["plansformer", "--model.name=scratch-1x32", *planning, "--data.max_new_tokens=2"],
    }


def study_flags(folder, model):
    flags = [f"--model.name={model}", "--data.source=jsonl", f"--data.path={folder / 'talk.jsonl'}", "--count=2"]
    return [*flags, "--fit.trainer.max_steps=1", "--model.max_new_tokens=2", *(f"--fit.{x[2:]}" for x in UNWATCHED)]


@pytest.fixture(scope="module")
def stored(tiny, tmp_path_factory):
    """For each job, a run of four steps in `<job>-whole`, and one that stopped after two in `<job>`."""
    folder, code = tmp_path_factory.mktemp("stored"), tmp_path_factory.mktemp("release")
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("the released commit is not in this checkout's history")
    subprocess.run(["tar", "-x"], cwd=code, input=archive.stdout, check=True)
    commands = []
    for job, (recipe, *flags) in describe_jobs(folder, tiny(depth=2)).items():
        flags += [*UNWATCHED, "--model.schedule=constant", "--model.warmup=0", "--trainer.accelerator=cpu"]
        for name, steps in ((f"{job}-whole", 4), (job, 2)):
            commands.append([recipe, "fit", f"--run_dir={folder / name}", *flags, f"--trainer.max_steps={steps}"])
    small = [f"--model.name={tiny(depth=2)}", "--data.builtin_sizes=[2,1,2]", *UNWATCHED, "--trainer.accelerator=cpu"]
    commands.append(["costom", "fit", f"--run_dir={folder / 'bridge'}", *small])
    commands.append(["costom", "study", f"--run_dir={folder / 'study'}", *study_flags(folder, tiny(depth=2))])
    commands.append(["anneal", "study", f"--run_dir={folder / 'anneal'}", f"--model.name={tiny(depth=2)}", *ANNEALING])
    steering = [f"--model.name={tiny(depth=2)}", "--data.count=5", "--heads=[2]", "--random=1"]
    commands.append(["beliefs", "steer", f"--run_dir={folder / 'steer'}", *steering])
    environment = os.environ | {"PYTHONPATH": f"{code}{os.pathsep}{code / 'scripts'}", "OMP_NUM_THREADS": "1"}
    made = subprocess.run(
        [sys.executable, "-c", DRIVER, json.dumps(commands)], cwd=code, env=environment, capture_output=True
    )
    assert made.returncode == 0, made.stderr.decode()
    assert json.loads((folder / "sft/run.json").read_text())["format_version"] == 1
    return folder


@pytest.mark.parametrize("job", ["sft", "builtin", "folder", "reward", "ppo", "costom", "plansformer"])
def test_a_run_resumes_on_its_own_split_to_the_same_weights(stored, job, monkeypatch):
    monkeypatch.setattr("modules.backbone.kernels.products.mkl_is_slow", lambda: False)  # oneDNN rounds otherwise
    recipe = json.loads((stored / job / "run.json").read_text())["recipe"]
    run(recipe, "fit", stored / job, "--ckpt_path=last", "--trainer.max_steps=4")
    torch.testing.assert_close(weights(stored / job), weights(stored / f"{job}-whole"), rtol=0, atol=0)
    assert (stored / job / "export-earlier").is_dir()


def test_a_config_repeats_its_run(stored, tmp_path):
    run("sft", "fit", tmp_path, "--config", stored / "sft-whole/config.yaml")
    torch.testing.assert_close(weights(tmp_path), weights(stored / "sft-whole"), rtol=0, atol=0)
    assert predictions(tmp_path) == predictions(stored / "sft-whole")


def test_an_export_brings_its_data_and_no_trained_row_is_scored(stored, tmp_path):
    SFTRecipe.call(["export", f"--run_dir={stored / 'sft-whole'}", f"--output={tmp_path / 'new'}"])
    for name, export in {"a": stored / "sft-whole/export", "b": tmp_path / "new"}.items():
        run("sft", "test", tmp_path / name, "--model.name", export)
        assert results(tmp_path / name)["test/loss"] == pytest.approx(results(stored / "sft-whole")["test/loss"])
        run("sft", "test", tmp_path / f"{name}-all", "--model.name", export, "--data.test_path", stored / "rows.jsonl")
        assert [results(tmp_path / f"{name}-all")[key] for key in ("test/examples", "data/test/seen_prompts")] == [
            6,
            14,
        ]


def test_a_run_whose_file_has_changed_is_not_scored_on_it(stored, tmp_path):
    folder, path = shutil.copytree(stored / "sft-whole", tmp_path / "run"), stored / "rows.jsonl"
    content = path.read_text()
    path.write_text(content + '{"prompt": "one", "completion": "more"}\n')
    try:
        with pytest.raises(InputError, match="has no record of its rows"):
            run("sft", "validate", folder, "--ckpt_path=last")
    finally:
        path.write_text(content)


def test_a_study_goes_on(stored, stages_in_process):
    before = predictions(stored / "study/costom/generate")
    shutil.rmtree(stored / "study/costom/generate")
    CoSToMRecipe.call(["study", f"--run_dir={stored / 'study'}"])
    assert stages_in_process == [stored / "study/costom/generate"]
    assert [row["dialogue"] for row in predictions(stages_in_process[0])] == [row["dialogue"] for row in before]


def test_a_studys_unfinished_stage_trains_as_it_would_have(stored, stages_in_process):
    before = weights(stored / "study/costom/fit")
    shutil.rmtree(stored / "study/costom/fit")
    CoSToMRecipe.call(["study", f"--run_dir={stored / 'study'}"])
    torch.testing.assert_close(weights(stored / "study/costom/fit"), before, rtol=0, atol=0)


def test_an_annealing_study_goes_on_with_options_in_their_given_order(stored, stages_in_process):
    stage = stored / "anneal/seed_0/rlhf/builtin"
    before = predictions(stage)
    shutil.rmtree(stage)
    AnnealRecipe.call(["study", f"--run_dir={stored / 'anneal'}"])
    assert stages_in_process == [stage]
    torch.testing.assert_close(*([row["log_probs"] for row in rows] for rows in (predictions(stage), before)))


def test_a_steering_config_repeats_the_published_protocol(stored, tmp_path):
    BeliefsRecipe.call(["steer", f"--run_dir={tmp_path}", f"--config={stored / 'steer/config.yaml'}"])
    unsteered = [f"steer/none/forward_belief/{key}" for key in ("true", "false", "both", "first_option")]
    assert [results(tmp_path)[key] for key in unsteered] == [results(stored / "steer")[key] for key in unsteered]


def test_a_bridge_opens_with_no_anchor_and_does_not_resume_on_the_new_dialogues(stored, tmp_path):
    folder = stored / "bridge"
    tested = run("costom", "test", tmp_path / "test", "--model.name", folder / "export").model
    repeated = run("costom", "fit", tmp_path / "fit", "--config", folder / "config.yaml").model
    loaded = run("costom", "validate", tmp_path / "ckpt", "--ckpt_path", folder / "checkpoints/last.ckpt").model
    for model in (tested, repeated, loaded):
        assert (model.read_layer, model.write_layer, *vars(model.loss_weights).values()) == (1, 0, 0, 0, 0)
    with pytest.raises(InputError, match="data has changed"):
        run("costom", "fit", folder, "--ckpt_path=last", "--trainer.max_epochs=2")
