"""A study's stages, each a process with a folder of its own. Started again, a study carries on."""

import json
import subprocess
import sys
from typing import Any

import yaml

from datamodules import InputError
from recipes.runtime.run_folder import RunFolder
from recipes.runtime.terminal import say


class Stages:
    """The folder of a study, which holds one for each stage.

    Args:
        run_dir: A new folder, or that of this study.
        recipe: Whose study it is.
        settings: What defines the study. Left empty, they are those that the folder was begun with.
    """

    def __init__(self, run_dir: str | None, recipe: str, settings: dict[str, Any]) -> None:
        self.folder, self.settings = RunFolder.new(run_dir, recipe), settings
        if not (self.folder.path / "config.yaml").is_file():
            self.folder.require_empty()
            self.folder.begin(recipe, "study", None, {}, yaml.safe_dump(settings))
            return
        self.settings = yaml.safe_load((RunFolder.earlier(run_dir).path / "config.yaml").read_bytes())
        if json.loads((self.folder.path / "run.json").read_bytes())["subcommand"] != "study":
            raise InputError(f"{run_dir} holds a run that is no study. Choose another --run_dir.")
        if settings and settings != self.settings:
            if any(self.folder.path.glob("*/config.yaml")):
                raise InputError(
                    f"{run_dir} was begun with other settings. Leave them out, or choose another --run_dir."
                )
            self.settings = settings  # its first stage refused the others
            self.folder.write_text("config.yaml", yaml.safe_dump(settings))

    def fit(self, name: str, recipe: str, flags: list[str]) -> dict[str, float]:
        """The stage's results, once it has finished."""
        path = self.folder.path / name
        if (path / "report.html").is_file():
            say(f"{name}: finished already.")
        else:
            say(f"\n{name}:")
            flags = ["--ckpt_path=last"] if (path / "config.yaml").is_file() else flags
            command = [sys.executable, "-P"][: 1 + sys.flags.safe_path]
            if status := subprocess.call([*command, "-m", f"recipes.{recipe}", "fit", f"--run_dir={path}", *flags]):
                raise InputError(
                    f"{name} ended with status {status}. Carry on with: study --run_dir {self.folder.path}"
                )
        return dict(json.loads((path / "results.json").read_bytes()))
