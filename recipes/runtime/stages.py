"""A study's stages, each a process with a folder of its own. Started again, a study carries on."""

import fcntl
import io
import json
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from importlib import import_module
from typing import Any

from datamodules import InputError
from recipes.runtime.arguments import flatten
from recipes.runtime.functions import Commands
from recipes.runtime.run_folder import RunFolder
from recipes.runtime.runs import LongRun, require_same
from recipes.runtime.terminal import say

Flags = dict[str, Any] | None  # a stage's settings, as in --sft.model.lr 0.001


class Stages(LongRun):
    """The folder of a study, which holds one for each stage."""

    def stage(self, name: str, recipe: str, subcommand: str, flags: list[str]) -> dict[str, float]:
        """The stage's results, once it has finished."""
        path, record = self.folder.path / name, self.folder.path / "stages.json"
        settings = {flag.removeprefix("--"): value for flag, _, value in (each.partition("=") for each in flags)}
        here = str(self.folder.path.absolute())  # the folder may move, and config.yaml may give 1 back as 1.0
        settings = {flag: value.replace(here, "").removesuffix(".0") for flag, value in settings.items()}
        with self._alone() as lock:
            known = self.folder.read(record.name, json.loads) if record.is_file() else {}
            if (path / "report.html").is_file():
                mend = "Keep them, or delete its folder and those of the stages that build on it"
                require_same(known.get(name, settings), settings, f"The stage {name} has finished", mend)
                say(f"{name}: finished already.")
            else:
                say(f"\n{name}:")
                self.folder.write_json(record.name, known | {name: settings})
                if RunFolder(path).checkpoint("last").is_file():
                    flags = [*flags, "--ckpt_path=last"]
                elif path.exists():
                    shutil.rmtree(path)  # it ended with nothing to carry on from
                python = [sys.executable, "-P"][: 1 + sys.flags.safe_path]
                command = [*python, "-m", f"recipes.{recipe}", subcommand, f"--run_dir={path}", *flags]
                if status := _wait_for(command, lock):
                    mend = f"Carry on with: {self.subcommand} --run_dir {self.folder.path}"
                    raise InputError(f"{name} ended with status {status}. {mend}")
        return dict(RunFolder(path).read("results.json", json.loads))

    @contextmanager
    def _alone(self) -> Iterator[int]:
        """A stage inherits the lock, since it may outlive a study that is killed."""
        lock = os.open(self.folder.path, os.O_RDONLY)
        try:
            with suppress(OSError):  # some network file systems have no locks
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    say(f"Waiting for a stage that another process is running in {self.folder.path}.")
                    fcntl.flock(lock, fcntl.LOCK_EX)
            yield lock
        finally:
            os.close(lock)


def _wait_for(command: list[str], lock: int) -> int:
    """Ctrl-C reaches the stage too, which needs time to save. `subprocess.call` would kill it."""
    interrupted = []
    before = signal.signal(signal.SIGINT, lambda *_: interrupted.append(True))
    try:
        return subprocess.call(command, pass_fds=[lock]) or (128 + signal.SIGINT) * bool(interrupted)
    finally:
        signal.signal(signal.SIGINT, before)


def as_flags(*layers: Flags) -> list[str]:
    """Later layers win."""
    settings = {key: value for layer in layers for key, value in flatten(layer)}
    return [f"--{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in settings.items()]


def check_flags(section: str, recipe: str, subcommand: str, flags: list[str]) -> None:
    """Parse a stage's flags now, so that a slip in the last stage's shows before the first has run."""
    classes = [each for each in vars(import_module(f"recipes.{recipe}")).values() if isinstance(each, type)]
    [commands] = [each for each in classes if issubclass(each, Commands) and getattr(each, "recipe", "") == recipe]
    try:
        with redirect_stdout(io.StringIO()), suppress(SystemExit):
            commands.call([subcommand, *flags, "--print_config"])
    except InputError as error:
        raise InputError(f"In the flags for {section}: {error}") from error
