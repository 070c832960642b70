import json
import shutil

import pytest

from datamodules import InputError
from recipes.costom import CoSToMRecipe
from recipes.runtime.run_folder import RunFolder

ROW = {"dialogue": ["Ana: Hi."], "questions": [{"question": "Why?", "answer": "so"}]}


@pytest.fixture
def refusal(tiny, tmp_path, capsys, monkeypatch):
    """Runs a command that must fail, and returns its one line."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    name = tiny("gpt2")

    def run(*flags, subcommand="fit"):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            CoSToMRecipe.main([subcommand, "--model.name", name, *map(str, flags)])
        assert stop.value.code == 2
        assert not (tmp_path / "runs").exists()
        [line] = capsys.readouterr().err.splitlines()
        assert len(line) < 400
        return line

    return run


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data.source jsonl --data.path gone.jsonl", "Cannot read gone.jsonl: No such file"),
        ("--data.source persuasive_tom --data.path gone", "Cannot read gone: No such file"),
        ("--data.source jsonl", "needs --data.path"),
        ("--data.path own.jsonl", "--data.source jsonl"),
        ("--data.source csv", "--data.source"),
        ("--data.batch_size 0", "--data.batch_size must be at least 1"),
        ("--data.max_length 20", "the dialogue is too long"),
        ("--data.builtin_sizes [0,1,1]", "no train conversations"),
        ("--model.name nobody/nothing", "Cannot load the model 'nobody/nothing'"),
        ("--model.name .", "config.json"),
        ("--model.read_layer 4", "--model.read_layer 4 is out of range"),
        ("--model.read_layer -1", "has layers 0 to 3"),
        ("--model.write_layer 3", "Choose from 0 to 2"),
        ("--model.read_layer two", "--model.read_layer"),
        ("--model.raed_layer 1", "raed_layer"),
        ("--trainer.strategy sideways", "sideways"),
        ("--preset huge", "negotiation_tom_small"),
        ("--config gone.yaml", "gone.yaml"),
        ("--ckpt_path last", "needs the --run_dir"),
        ("--ckpt_path gone.ckpt", "no checkpoint at gone.ckpt"),
    ],
)
def test_a_mistaken_flag_ends_in_one_line(refusal, flags, message):
    assert message in refusal(*flags.split())


def test_a_dialogue_beyond_the_models_context_is_named_by_line(refusal, write_rows):
    path = write_rows([ROW | {"conversation": n} for n in range(5)] + [ROW | {"dialogue": ["Ana: la la"] * 200}])
    line = refusal("--data.source=jsonl", "--data.path", path)
    assert "rows.jsonl, line 6: the dialogue is too long" in line
    assert "the limit is 256" in line


def test_a_question_needs_its_dialogue(refusal):
    assert "both --dialogue and --question" in refusal("--question", "Why?", subcommand="predict")


@pytest.fixture(scope="module")
def finished(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    CoSToMRecipe(
        [
            "fit",
            "--model.name",
            tiny("gpt2"),
            "--model.read_layer=1",
            "--data.builtin_sizes=[2,0,2]",
            "--data.speech_contexts=0",
            f"--run_dir={folder}",
        ]
    )
    return folder


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--run_dir {}", "resume there with --ckpt_path last"),
        ("--run_dir {} --ckpt_path last --model.read_layer 2", "has read_layer 1, not 2"),
        ("--run_dir {} --ckpt_path last --model.lora_rank 3", "has lora_rank 32, not 3"),
        ("--run_dir {} --ckpt_path last --model.optimizer adamw", "has optimizer muon, not adamw"),
        ("--run_dir {} --ckpt_path last --data.seed 1", "has --data.seed 0, not 1"),
        ("--ckpt_path {}/config.yaml", "damaged"),
        ("--model.name {}", "is a run folder"),
        ("--model.name {}/export --model.read_layer 2", "trained with read layer 1"),
    ],
)
def test_a_mistake_about_an_earlier_run_leaves_its_files_alone(refusal, finished, flags, message):
    def contents():
        return {
            path: path.read_bytes()
            for path in finished.rglob("*")
            if path.is_file() and "tensorboard" not in path.parts
        }

    before = contents()
    assert message in refusal(*flags.format(finished).split())
    assert contents() == before


def test_a_run_does_not_resume_with_changed_data(refusal, tiny, write_rows):
    rows = [ROW | {"dialogue": [f"Ana: I need {n} ropes."]} for n in range(4)]
    CoSToMRecipe(
        ["fit", "--model.name", tiny("gpt2"), "--data.source=jsonl", f"--data.path={write_rows(rows)}", "--run_dir=a"]
    )
    write_rows(rows[:3])
    assert "The data has changed" in refusal("--run_dir=a", "--ckpt_path=last")


def test_a_run_that_diverges_is_neither_scored_nor_exported(tiny, tmp_path):
    flags = ["--model.optimizer=sgd", "--model.lr=1e30", "--data.builtin_sizes=[4,0,2]", f"--run_dir={tmp_path}"]
    with pytest.raises(InputError, match="not finite"):
        CoSToMRecipe(["fit", "--model.name", tiny("gpt2"), *flags])
    assert not {"results.json", "export"} & {path.name for path in tmp_path.iterdir()}


def test_an_export_from_a_newer_release_is_refused(refusal, finished, tmp_path):
    export = shutil.copytree(finished / "export", tmp_path / "export")
    (export / "glassfit.json").write_text(json.dumps({"format_version": 99}))
    assert "newer glassfit" in refusal("--model.name", export)


def test_a_failed_write_keeps_the_old_file(tmp_path):
    folder = RunFolder(tmp_path)
    folder.write_text("a.txt", "old")
    with pytest.raises(UnicodeEncodeError):
        folder.write_text("a.txt", "new \ud800")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a.txt": "old"}


def test_a_flag_in_place_of_the_subcommand_is_named(refusal):
    assert "A subcommand must come before --data.path=rows.jsonl" in refusal(subcommand="--data.path=rows.jsonl")
