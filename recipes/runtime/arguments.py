"""The flags that stand for a configuration file: a preset, a run folder or a checkpoint."""

import argparse
import json
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from datamodules import InputError
from modules.importing import absolute
from modules.training.tuner import Tuner
from recipes.runtime.checkpoints import open_checkpoint
from recipes.runtime.config_files import amend_configs, section
from recipes.runtime.run_folder import NAMED_CHECKPOINTS, RunFolder
from recipes.runtime.version1_configs import upgrade_configs

_PRESETS = Path(__file__).parents[1] / "presets"


def find_presets(recipe: str) -> dict[str, Path]:
    """Return a recipe's shipped configurations, by name."""
    return {path.stem: path for path in sorted((_PRESETS / recipe).glob("*.yaml"))}


def find_preset(recipe: str, name: str) -> Path:
    """Return the path of a shipped configuration, and refuse an unknown name."""
    if name not in (presets := find_presets(recipe)):
        choices = f"Choose from {', '.join(presets)}" if presets else f"recipes.{recipe} has none"
        raise InputError(f"There is no preset {name!r}. {choices}.")
    return presets[name]


def flatten(settings: Any, prefix: str = "") -> Iterable[tuple[str, Any]]:
    """Yield nested settings by their dotted names."""
    for key, value in (settings or {}).items():
        yield from flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else [(f"{prefix}{key}", value)]


def in_full(flag: str, value: Any) -> Any:
    """Return a flag's value, with an absolute path in place of a relative one."""
    if flag.endswith(("paths", "reward", "watch")) and isinstance(value, list):
        return list(map(absolute, value))
    names_file = flag.endswith(("path", "name", "exclude", "strategy", "config", "reward", "watch", "function"))
    return absolute(value) if names_file and isinstance(value, str) else value


def expand_arguments(arguments: list[str], module_type: type[Tuner]) -> list[str]:
    """Put a run's or a checkpoint's configuration, then the preset's, before all flags, so that any flag wins."""
    finder = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    arguments = [
        argument for argument in arguments if not argument.startswith("--local_rank=")
    ]  # the deepspeed launcher adds it
    for flag in ("--preset", "--run_dir", "--ckpt_path", "--model.name"):
        finder.add_argument(flag, nargs="?")
    typed, _ = finder.parse_known_args(arguments[1:])

    files: list[Path | str] = []
    if typed.ckpt_path in NAMED_CHECKPOINTS:
        files.append(RunFolder.earlier(typed.run_dir).path / "config.yaml")
        if arguments[0] != "fit":  # the cluster that trained it may be gone
            files.append(json.dumps({"trainer": {"strategy": "auto", "devices": 1, "num_nodes": 1}}))
    elif typed.ckpt_path and typed.ckpt_path != "null":
        files.append(json.dumps({"model": module_type.settings_in(open_checkpoint(Path(typed.ckpt_path)))}))
    if typed.preset:
        files.append(find_preset(module_type.recipe, typed.preset))
    expanded = upgrade_configs([*arguments[:1], *(f"--config={file}" for file in files), *arguments[1:]])
    return amend_configs(expanded, partial(_unpin_other_model, vars(typed)["model.name"]))


def _unpin_other_model(typed_name: str | None, config: dict[str, Any]) -> dict[str, Any]:
    """Return the override that drops a configuration's revision, if another model is typed in place of the one that it
    names.
    """
    model = section(config, "model")
    names_another = typed_name and model.get("name", typed_name) != in_full("name", typed_name)
    return {"model": {"revision": None}} if names_another and model.get("revision") else {}
