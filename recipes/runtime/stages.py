"""A study's stages, each a process with a folder of its own. Started again, a study resumes."""

import io
import json
import shutil
import signal
import subprocess
import sys
import time
from contextlib import redirect_stdout, suppress
from importlib import import_module
from typing import Any

import yaml

from datamodules import InputError
from recipes.runtime.arguments import flatten
from recipes.runtime.changeable_settings import require_same_study
from recipes.runtime.flags import flags_from_a_study
from recipes.runtime.flags.command import Command
from recipes.runtime.functions import Commands
from recipes.runtime.run_folder import RunFolder
from recipes.runtime.runs import LongRun
from recipes.runtime.terminal import say

Flags = dict[str, Any] | None  # a stage's settings, as in --sft.model.lr 0.001


class Stages(LongRun):
    """The folder of a study, which holds one for each stage."""

    def stage(self, name: str, recipe: str, subcommand: str, flags: list[str]) -> dict[str, float]:
        """Run a stage in its own process and folder, unless it has finished, and return its results."""
        path = self.folder.path / name
        record = self.folder.path / "stages.json"
        settings = {flag.removeprefix("--"): value for flag, _, value in (flag.partition("=") for flag in flags)}
        here = str(self.folder.path.absolute())  # the folder may move, and config.yaml may give 1 back as 1.0
        settings = {flag: value.replace(here, "").removesuffix(".0") for flag, value in settings.items()}
        known = self.folder.read(record.name, json.loads) if record.is_file() else {}
        _wait_until_free(RunFolder(path))
        if (path / "report.html").is_file():
            advice = "Keep them, or delete its folder and those of the stages that build on it"
            require_same_study(known.get(name, settings), settings, f"The stage {name} has finished", advice)
            say(f"{name}: finished already.")
        else:
            say(f"\n{name}:")
            self.folder.write_json(record.name, known | {name: settings})
            self._run_stage(name, recipe, subcommand, flags)
        return dict(RunFolder(path).read("results.json", json.loads))

    def _run_stage(self, name: str, recipe: str, subcommand: str, flags: list[str]) -> None:
        path = self.folder.path / name
        if RunFolder(path).checkpoint("last").is_file():
            flags = [*flags, "--ckpt_path=last"]
        elif path.exists():
            shutil.rmtree(path)  # it ended with nothing to resume from
        python = [sys.executable, "-P"][: 1 + sys.flags.safe_path]
        with flags_from_a_study():
            status = _wait_for([*python, "-m", f"recipes.{recipe}", subcommand, f"--run_dir={path}", *flags])
        if status:
            advice = f"Resume with: {self.subcommand} --run_dir {self.folder.path}"
            raise InputError(f"{name} ended with status {status}. {advice}")


def _wait_until_free(stage: RunFolder) -> None:
    """Wait until no process runs in a stage's folder, since a stage may outlive a study that was killed."""
    if stage.in_use:
        say(f"Waiting for the stage that another process is running in {stage.path}.")
    while stage.in_use:
        time.sleep(1)


def _wait_for(command: list[str]) -> int:
    """Run a command and return its exit status.

    Ctrl-C reaches the stage too, which needs time to save, so it is kept from `subprocess.call`, which would kill it.
    """
    interrupted = []
    before = signal.signal(signal.SIGINT, lambda *_: interrupted.append(True))
    try:
        return subprocess.call(command) or (128 + signal.SIGINT) * bool(interrupted)
    finally:
        signal.signal(signal.SIGINT, before)


def as_flags(*layers: Flags) -> list[str]:
    """Turn groups of settings into flags. Where two set the same flag, the later wins."""
    settings = {key: value for layer in layers for key, value in flatten(layer)}
    return [f"--{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in settings.items()]


def check_flags(section: str, recipe: str, subcommand: str, flags: list[str]) -> Command:
    """Parse a stage's flags now, so that a slip in the last stage's shows before the first has run."""
    classes = [member for member in vars(import_module(f"recipes.{recipe}")).values() if isinstance(member, type)]
    [commands] = [
        candidate
        for candidate in classes
        if issubclass(candidate, Commands) and getattr(candidate, "recipe", "") == recipe
    ]
    try:
        with redirect_stdout(io.StringIO()) as printed, suppress(SystemExit):
            commands.call([subcommand, *flags, "--print_config"])
    except InputError as error:
        raise InputError(f"In the flags for {section}: {error}") from error
    return Command(subcommand, dict(flatten(yaml.safe_load(printed.getvalue()))), commands.unused_flags)
