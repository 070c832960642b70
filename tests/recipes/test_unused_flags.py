import json
import re
import shlex

import pytest
import yaml

from datamodules import InputError
from recipes.runtime.arguments import find_presets
from recipes.runtime.flags import read_choices, read_texts
from recipes.runtime.flags.refusal import check_command
from tests.recipes.test_docs import COMMANDS
from tests.runs import RECIPES, predictions, results, run

LABELLED = [{"text": f"{who} needs {n}", "label": who} for n in range(8) for who in ("Alice", "Bob")]


class Accepted(Exception):
    pass


@pytest.fixture
def refusal(monkeypatch):
    """Gives the message with which a command line is refused for an unused flag, or None. Nothing runs."""

    def stop_after(*arguments):
        check_command(*arguments)
        raise Accepted

    monkeypatch.setattr("recipes.runtime.flags.refusal.check_command", stop_after)

    def call(line):
        recipe, *arguments = shlex.split(line)
        with pytest.raises((Accepted, InputError)) as caught:
            RECIPES[recipe].call(arguments)
        return None if caught.type is Accepted else str(caught.value)

    return call


@pytest.fixture(scope="module")
def fitted(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("probed")
    (folder / "labelled.json").write_text(json.dumps(LABELLED))
    flags = ["--data.builtin_sizes=[8,2,2]", "--data.max_new_tokens=1", "--model.lr=0.02", "--model.warmup=0"]
    run(
        "sft", "fit", folder / "run", "--model.name", tiny(depth=2), *flags, f"--data.probe_path={folder}/labelled.json"
    )
    return folder / "run"


@pytest.mark.parametrize(
    ("start", "flag"),
    [
        ("sft validate", "--model.lr 0.1"),
        ("sft fit", "--data.test_fraction 0"),
        ("sft fit --data.path a --data.val_path b", "--data.val_fraction 0.5"),
        ("sft fit", "--curvature.trace_samples 16"),
        ("sft predict --prompt Hi", "--data.path a"),
        ("sft predict", "--data.probe_path a"),
        ("ppo test", "--data.batch_size 2"),
        ("costom fit --data.source casino", "--data.val_fraction 0.5"),
        ("plansformer fit", "--model.lora_rank 4"),
        ("plansformer data", "--seed_everything 1"),
        ("audit prefill", "--judge.name m"),
        ("anneal fit --arm rlhf", "--sft.model.lr 0.1"),
    ],
)
def test_a_flag_that_nothing_would_read_is_refused_in_one_line(refusal, start, flag):
    assert re.fullmatch(rf"{flag.split()[0]} has no effect here: [^\n]+\.", refusal(f"{start} {flag}"))


@pytest.mark.parametrize(
    ("line", "flag"),
    [
        ("sft test --model.warm=0.5", "model.warmup"),
        ("sft test --model '{warmup: 0.5}'", "model.warmup"),
        ("costom chat --data.batch_size 2", "model.batch_size"),
    ],
)
def test_a_flag_is_known_cut_short_in_its_group_and_by_its_alias(refusal, line, flag):
    assert refusal(line).startswith(f"--{flag} has no effect")


@pytest.mark.parametrize(
    ("start", "flag"),
    [
        ("plansformer study", "--data.test_fraction=0.5"),
        ("costom study --model.name {}", "--fit.curvature.top=3"),
        ("anneal fit --model.name {}", "--ppo.data.val_fraction=0.5"),
        ("anneal study --model.name {}", "--test.data.max_new_tokens=5"),
    ],
)
def test_a_study_refuses_what_its_stage_would_not_read_before_it_begins(tiny, tmp_path, start, flag):
    recipe, *arguments = start.format(tiny(depth=2)).split()
    with pytest.raises(InputError, match=f"{flag.partition('=')[0]} has no effect"):
        RECIPES[recipe].call([*arguments, f"--run_dir={tmp_path / 'study'}", flag])
    assert not (tmp_path / "study").exists()


def test_a_stored_configuration_and_a_repeat_of_its_flags_suit_every_subcommand(refusal, fitted):
    for subcommand in ("validate", "test", "predict"):
        assert refusal(f"sft {subcommand} --config {fitted}/config.yaml") is None
    assert refusal(f"sft test --run_dir {fitted} --ckpt_path last --model.lr 0.02") is None
    assert "--model.lr has no effect" in refusal(f"sft test --run_dir {fitted} --ckpt_path last --model.lr 0.03")


@pytest.mark.parametrize("start", ["costom predict", "costom trace", "plansformer solve", "beliefs steer"])
def test_a_preset_suits_subcommands_that_read_only_part_of_it(refusal, start):
    assert refusal(f"{start} --preset {max(find_presets(start.split()[0]))}") is None


def test_no_documented_command_is_refused(refusal):
    lines = [f"{recipe} {re.sub(r'--(ckpt_path|config) [^ ]+', '', line)}" for recipe, line in sorted(COMMANDS)]
    assert {line: message for line in lines if "--help" not in line and (message := refusal(line))} == {}


def test_validate_probes_an_export_as_its_last_step_was_probed(fitted, tmp_path):
    flags = ["--data.builtin_sizes=[8,2,2]", f"--data.probe_path={fitted.parent}/labelled.json"]
    run("sft", "validate", tmp_path, "--model.name", fitted / "export", *flags)
    found, expected = ({k: v for k, v in results(each).items() if "probes/" in k} for each in (tmp_path, fitted))
    assert "probes/label/layer_1/auroc" in found
    assert found == pytest.approx({key: value for key, value in expected.items() if "untrained" not in key})
    assert "AUROC" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.parametrize("typed", [["yes", "no"], ['["yes","no"]'], ["[yes,no]"], ["[yes,", "no]"], ["['yes', 'no']"]])
def test_choices_are_read_however_a_list_is_typed(typed):
    assert read_choices(typed) == ["yes", "no"]


def test_texts_in_brackets_stay_text():
    assert read_choices(["[a]", "[b]"]) == read_choices(['["[a]", "[b]"]']) == ["[a]", "[b]"]
    for text in ("[1, 2, 3]", "[INST] Hi [/INST]", "[citation needed]", "[]"):
        assert read_texts([text]) == [text]
    with pytest.raises(InputError, match="two different answers"):
        read_choices(["yes,no"])


def test_lists_in_brackets_reach_the_model(tiny, tmp_path):
    model, asked = ["--model.name", tiny(depth=2)], ["--dialogue=Alice: Hi.", "--question=Where?"]
    run("costom", "predict", tmp_path / "a", *model, *asked, "--choices", '["lake","hill"]')
    assert predictions(tmp_path / "a")[0]["prediction"] in ("lake", "hill")
    run("sft", "predict", tmp_path / "b", *model, "--data.max_new_tokens=1", "--prompt", '["rope","salt"]')
    assert [each["prompt"] for each in predictions(tmp_path / "b")] == ["user: rope", "user: salt"]


@pytest.mark.parametrize("recipe", ["anneal", "audit", "beliefs", "costom", "plansformer"])
def test_every_flag_for_a_list_of_texts_splits_a_list_in_brackets(recipe, capsys):
    subcommand, flags = {
        "anneal": ("study", ["benchmarks"]),
        "audit": ("disposition", ["tuned", "compare", "judge.stop"]),
        "beliefs": ("probe", ["compare"]),
        "costom": ("chat", ["wants"]),
        "plansformer": ("fit", ["probes.layers"]),
    }[recipe]
    with pytest.raises(SystemExit, match="0"):
        RECIPES[recipe].call([subcommand, *(f'--{flag}=["a","b"]' for flag in flags), "--print_config"])
    printed = yaml.safe_load(capsys.readouterr().out)
    for group, _, name in (flag.rpartition(".") for flag in flags):
        assert (printed[group] if group else printed)[name] == ["a", "b"]
