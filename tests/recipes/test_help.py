"""What --help opens with, and how a message names a setting."""

import re

import pytest

from datamodules import InputError
from modules import SFT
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
