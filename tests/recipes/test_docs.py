import re
import shlex

import pytest

from tests.runs import RECIPES, ROOT

PAGES = [page.read_text("utf-8").replace("\\\n", "") for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"))]
COMMANDS = {found for page in PAGES for found in re.findall(r"(?:-m|--module) recipes\.(\w+) ([a-z][^`\n#]*)", page)}


@pytest.mark.parametrize(("name", "command"), sorted(COMMANDS))
def test_every_documented_command_parses(name, command, capsys):
    subcommand, *flags = shlex.split(re.sub(r"--ckpt_path \S+", "", command))
    with pytest.raises(SystemExit, match="0"):
        RECIPES[name].call([subcommand, *flags, "--print_config"])
    assert capsys.readouterr().out
