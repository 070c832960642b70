"""What --help opens with, and how a message names a setting."""

import re

import pytest

from datamodules import InputError
from modules import SFT
from recipes.quick import answers
from tests.processes import finish, start
from tests.runs import RECIPES

SUBCOMMANDS = [
    (name, subcommand)
    for name, recipe in RECIPES.items()
    if name != "compare"  # which has none
    for subcommand in {**getattr(recipe, "subcommands", dict)(), **recipe.functions()}
]


@pytest.mark.parametrize(("recipe", "subcommand"), SUBCOMMANDS)
def test_help_opens_with_an_example_that_uses_only_the_subcommand_s_flags(recipe, subcommand, capsys):
    with pytest.raises(SystemExit):
        RECIPES[recipe].call([subcommand, "--help"])
    opening, _, all_flags = capsys.readouterr().out.partition("All flags follow")
    assert f"Example:\n  python -m recipes.{recipe} {subcommand}" in opening
    assert len(opening.splitlines()) < 22
    if (recipe, subcommand) != ("plansformer", "study"):  # which passes its flags on to `fit`
        assert set(re.findall(r"--[\w.]+\w", opening)) <= set(re.findall(r"--[\w.]+\w", all_flags))


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("--model.nme=x", "--model.name"),
        ("--lr=1", "--model.lr"),
        ("--batch-size=2", "--data.batch_size"),
        ("--trainer.max_epoch_s=2", "--trainer.max_epochs"),
    ],
)
def test_a_mistyped_flag_gets_the_nearest_one(typed, meant):
    with pytest.raises(InputError, match=rf"Did you mean {re.escape(meant)}\?$"):
        RECIPES["sft"].call(["fit", typed])


def test_a_flag_that_is_like_no_other_gets_no_guess():
    with pytest.raises(InputError, match=r"See --help\.$"):
        RECIPES["sft"].call(["fit", "--zzzz=1"])


def test_one_mistake_names_a_flag_on_the_command_line_and_an_argument_in_python(tiny):
    with pytest.raises(InputError, match=r"pass --model\.optimizer adamw"):
        RECIPES["sft"].call(["fit", "--model.name", tiny(), "--model.tuning=full", "--model.optimizer=muon"])
    with pytest.raises(InputError, match="pass `optimizer='adamw'`"):
        SFT(name=tiny(), tuning="full", optimizer="muon")


@pytest.mark.parametrize("recipe", dict(SUBCOMMANDS))
def test_a_recipe_s_help_offers_a_first_command_and_none_of_lightning_s_cut_sentences(recipe, capsys):
    with pytest.raises(SystemExit):
        RECIPES[recipe].call(["--help"])
    text = " ".join(capsys.readouterr().out.split())
    first = re.search(rf"To begin: python -m recipes\.{recipe} (\w+)", text)[1]
    assert (recipe, first) in SUBCOMMANDS
    assert "evaluation epoch" not in text


def test_once_a_subcommand_has_run_its_help_and_a_mistyped_flag_need_no_pytorch(tmp_path):
    first = finish(start("-m", "recipes.sft", "fit", "--help", PYTHONPROFILEIMPORTTIME="1"))
    assert re.search(r"\| +torch\n", first)
    second = finish(start("-m", "recipes.sft", "fit", "--help", PYTHONPROFILEIMPORTTIME="1"))
    mistyped = finish(start("-m", "recipes.sft", "fit", "--lr", "1", PYTHONPROFILEIMPORTTIME="1"), status=2)
    assert not re.search(r"\| +torch\n", second + mistyped)
    shown = [re.sub(r"import time:.*\n", "", output) for output in (first, second, mistyped)]
    assert shown[0] == shown[1] and "--data.path" in shown[1]
    assert shown[2] == "error: unrecognized arguments: --lr 1. Did you mean --model.lr?\n"


def answer_quickly(recipe, *arguments):
    """The exit status, or None if the command goes on to the real parser. That is first given the chance to store."""
    answers.answer_if_known(f"recipes.{recipe}", [arguments[0], "--run_dir=x"])
    with pytest.raises(SystemExit):
        RECIPES[recipe].call([arguments[0], "--help"])
    try:
        return answers.answer_if_known(f"recipes.{recipe}", arguments)
    except SystemExit as ending:
        return ending.code
    finally:
        answers._unfilled.clear()


@pytest.mark.parametrize(
    "line",
    [
        "sft fit --trainer.max_step 3 --local_rank=0 --print_config",
        "sft fit --trainer.callbacks+=a.B --trainer.callbacks.size 1",
        "sft fit --data.columns.prompt q --trainer.logger.init_args.name x --config c.yaml --model {} --model.lr -1",
        "sft fit --trainer.logger.help a.B --zzzz",
        "costom study --fit.model.lr 1 --data.batch_size 2",
        "anneal study --sft.model.lr 1 --model.lr 1",
        "plansformer study --model.lr 1 --trainer.max_steps 2",
        "beliefs probe --data.batch_size 2",
    ],
)
def test_the_quick_answer_refuses_nothing_that_the_parser_may_take(line):
    assert answer_quickly(*line.split()) is None


def test_the_quick_answer_is_not_given_once_the_code_has_changed(monkeypatch, tmp_path):
    monkeypatch.setattr(answers, "_ROOT", tmp_path)
    (tmp_path / "modules").mkdir()
    assert answer_quickly("beliefs", "probe", "--data.pth", "x") == 2
    (tmp_path / "modules/new.py").touch()
    assert answers.answer_if_known("recipes.beliefs", ["probe", "--data.pth", "x"]) is None
    answers._unfilled.clear()
