import re
import shlex

import pytest
import torch

from modules.importing import import_function
from tests.processes import finish, start
from tests.runs import RECIPES, ROOT, command, results, run, weights

PAGES = [page.read_text("utf-8").replace("\\\n", "") for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"))]
COMMANDS = {found for page in PAGES for found in re.findall(r"(?:-m|--module) recipes\.(\w+) ([a-z][^`\n#]*)", page)}


@pytest.mark.parametrize(("name", "line"), sorted(COMMANDS))
def test_every_documented_command_parses(name, line, capsys):
    subcommand, *flags = shlex.split(re.sub(r"--(ckpt_path|config) \S+", "", line))
    with pytest.raises(SystemExit, match="0"):
        RECIPES[name].call([subcommand, *flags, "--print_config"])
    assert capsys.readouterr().out


def test_the_example_recipe_is_short_and_at_gamma_0_trains_as_sft_does(tiny, tmp_path):
    [code] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/new_recipe.md").read_text("utf-8"), re.DOTALL)
    assert len(code.splitlines()) < 60
    (tmp_path / "focal.py").write_text(code)
    recipe = import_function(f"{tmp_path / 'focal.py'}:FocalRecipe", "")
    flags = ["--model.name", tiny(), "--data.builtin_sizes=[16,4,0]", "--model.optimizer=adamw", "--model.lr=0.01"]
    run("sft", "fit", tmp_path / "sft", *flags)
    for gamma in "02":
        recipe.main(command("focal", "fit", tmp_path / gamma, *flags, "--model.gamma", gamma)[1:])
    torch.testing.assert_close(weights(tmp_path / "0"), weights(tmp_path / "sft"))
    assert results(tmp_path / "2")["val/loss"] < results(tmp_path / "0")["val/loss"]


def test_the_list_of_recipes_is_whole_and_imports_no_torch():
    output = finish(start("-X", "importtime", "-m", "recipes"))
    assert set(re.findall(r"^  (\w+) +\S", output, re.MULTILINE)) == set(RECIPES)
    assert "torch" not in output


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_every_link_leads_to_a_page_and_a_heading(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / (file or page.name)
        assert target.is_file(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
            assert anchor in anchors, f"{file}#{anchor}"
