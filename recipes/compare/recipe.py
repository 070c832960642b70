"""The command line of `python -m recipes.compare`, which takes run folders in place of a subcommand."""

import argparse
import json
from collections.abc import Callable

from datamodules import InputError
from recipes.compare.pools import pool_by_settings
from recipes.compare.report import report_comparison
from recipes.compare.stored_run import StoredRun
from recipes.runtime.flags.command import Command, Unused
from recipes.runtime.flags.training_rules import unused_seed
from recipes.runtime.functions import Commands
from recipes.runtime.runs import Run


def compare(run: Run, run_paths: list[str] | None = None) -> None:
    """Set runs side by side: the settings that differ, their curves, and their differences paired by row.

    Args:
        run_paths: The run folders, which may also be typed without a flag. Each is set against the first.
    """
    stored = {earlier.path: earlier for earlier in map(StoredRun.open, run_paths or ())}
    if len(stored) < 2:
        raise InputError("Name two different run folders or more, as in: python -m recipes.compare runs/a runs/b")
    pools = pool_by_settings(list(stored.values()))
    findings = report_comparison(pools)
    lead = f"{len(stored)} runs of {len(pools)} {'settings' if len(pools) > 1 else 'setting'}."
    run.begin(lead=lead)
    run.finish(lead, findings)


class CompareRecipe(Commands):
    """Set runs side by side, and say which is better."""

    recipe = "compare"

    @staticmethod
    def unused_flags(command: Command) -> list[Unused]:
        return [unused_seed(command)]

    @classmethod
    def functions(cls) -> dict[str, Callable[..., None]]:
        return {"compare": compare}

    @classmethod
    def example(cls, subcommand: str) -> str:
        return "python -m recipes.compare runs/first runs/second"

    @classmethod
    def call(cls, arguments: list[str]) -> None:
        finder = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        for flag in ("--run_dir", "--config", "--preset", "--seed_everything", "--run_paths"):
            finder.add_argument(flag, nargs="?")
        finder.add_argument("folders", nargs="*")
        folders = finder.parse_known_intermixed_args(arguments)[0].folders
        flags = list(arguments)
        for folder in folders:
            flags.remove(folder)
        super().call(["compare", *flags, *([f"--run_paths={json.dumps(folders)}"] if folders else [])])
