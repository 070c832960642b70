"""The flags that stand for a configuration file, and short messages for mistaken ones."""

import argparse
import re
from pathlib import Path
from typing import NoReturn

from lightning.pytorch.cli import LightningArgumentParser

from datamodules import InputError
from recipes.runtime.run_folder import RunFolder

_PRESETS = Path(__file__).parents[1] / "presets"


class Parser(LightningArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        """Drop the two screens of usage, and the list of each type that a value failed to be."""
        lines = [line.strip() for line in message.splitlines()]
        causes = [line.removeprefix("- ") for line in lines[1:] if line.startswith("- ") and "NoneType" not in line]
        text = " ".join([lines[0], *(causes[:1] or lines[1:2])])
        text = re.sub(r'Parser key "([^"]+)":', r"--\1:", text)
        raise InputError(f"{text.rstrip('.')}. See --help.") from ex


def find_presets(recipe: str) -> dict[str, Path]:
    return {path.stem: path for path in sorted((_PRESETS / recipe).glob("*.yaml"))}


def expand_arguments(arguments: list[str], recipe: str) -> list[str]:
    """Put the configuration of a run that carries on, then the preset's, before all flags, so that any flag wins."""
    finder = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for flag in ("--preset", "--run_dir", "--ckpt_path"):
        finder.add_argument(flag, nargs="?")
    found, _ = finder.parse_known_args(arguments[1:])

    files = []
    if found.ckpt_path == "last":
        files.append(RunFolder.earlier(found.run_dir).path / "config.yaml")
    if found.preset:
        presets = find_presets(recipe)
        if found.preset not in presets:
            raise InputError(f"There is no preset {found.preset!r}. Choose from {', '.join(presets)}.")
        files.append(presets[found.preset])
    return [*arguments[:1], *(f"--config={file}" for file in files), *arguments[1:]]
