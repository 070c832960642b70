"""Runs and configurations of format version 1, which name no split rule and record no trained rows."""

import json
from collections.abc import Collection, Iterator
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import yaml

from datamodules import InputError
from datamodules.batching import ChatFormat
from datamodules.hub import digest_as_loaded, find_retyped_cell, local_folder
from datamodules.planning.datamodule import PlanDataModule
from datamodules.ppo import PromptDataModule
from datamodules.records import Files
from datamodules.reward import PreferenceDataModule
from datamodules.sft import SFTDataModule
from datamodules.tom import ToMDataModule
from modules.backbone.lora_settings import upgrade_model_settings
from recipes.runtime.run_folder import RunFolder

FLAGS_OF_VERSION_1 = {"split_version": 1}
# A stored configuration lists every flag, also those that cannot apply together, as a user's own does not.
_ONLY_STORED_TOGETHER = ({"seed", "test_fraction", "builtin_sizes"}, {"test_fraction", "max_nesting", "max_row_tokens"})
_DATA_TYPES: dict[str, Any] = {
    "sft": SFTDataModule,
    "reward": PreferenceDataModule,
    "ppo": PromptDataModule,
    "costom": ToMDataModule,
    "plansformer": PlanDataModule,
}


def has_stored_data_flags(arguments: list[str]) -> bool:
    """Whether a `--config` names a run's own configuration, of any version, which leaves no data flag open."""
    return any(_lists_every_flag(config.get("data")) for _, config in _with_configs(arguments))


def upgrade_configs(arguments: list[str]) -> list[str]:
    """Follow each `--config` that names a config.yaml of version 1 with its corrections. Later flags still win."""
    upgraded = []
    for argument, config in _with_configs(arguments):
        upgraded.append(argument)
        if corrections := _corrections(config):
            upgraded.append(f"--config={json.dumps(corrections)}")
    return upgraded


def _with_configs(arguments: list[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each argument, with the content of the configuration file that it names, if any."""
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        names_config = argument.startswith("--config=") or previous in ("--config", "-c")
        yield argument, _read_config(argument.removeprefix("--config=")) if names_config else {}


def _lists_every_flag(data: Any) -> bool:
    return isinstance(data, dict) and any(data.keys() >= flags for flags in _ONLY_STORED_TOGETHER)


def _read_config(name: str) -> dict[str, Any]:
    try:
        return dict(yaml.safe_load(Path(name).expanduser().read_bytes()))
    except (OSError, yaml.YAMLError, TypeError, ValueError):  # inline JSON, or a fault that the parser will name
        return {}


def _corrections(config: dict[str, Any]) -> dict[str, Any]:
    model = config["model"] if isinstance(config.get("model"), dict) else {}
    data = config.get("data", {})
    lacks_split_rule = _lists_every_flag(data) and "split_version" not in data
    corrections = {"model": upgrade_model_settings(model), "data": FLAGS_OF_VERSION_1 if lacks_split_rule else {}}
    return {section: flags for section, flags in corrections.items() if flags}


class Version1Run:
    """The folder of a `fit`, from whose configuration and data the trained rows can be found again."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.training_fingerprints = cache(self._read_fingerprints)

    @cached_property
    def config(self) -> dict[str, Any]:
        return self.folder.read("config.yaml", yaml.safe_load)

    @property
    def data_flags(self) -> dict[str, Any]:
        return FLAGS_OF_VERSION_1 | self.config["data"]

    def _read_fingerprints(self, chat: ChatFormat) -> frozenset[int] | None:
        """Those of the run's training split, or None if its files have changed or gone, or it misread them."""
        about = self.folder.about
        try:
            data = _DATA_TYPES[about["recipe"]](chat, **self.data_flags)
            data.fitting = True
            fingerprints: frozenset[int] = data.training_fingerprints()
        except InputError:
            return None
        stored = set(about["data"].values())
        unchanged = set(upgrade_digests(data.files.digests, stored).values()) <= stored
        return fingerprints if unchanged and not find_misread_row(data.files, stored) else None


def upgrade_digests(digests: dict[str, str], stored: Collection[str]) -> dict[str, str]:
    """The digests as version 1 took them. It hashed the rows of a folder or a hub id as `datasets` had typed them."""
    return {
        location: digest_as_loaded(location) if digest not in stored and _is_dataset(location) else digest
        for location, digest in digests.items()
    }


def find_misread_row(files: Files, stored: Collection[str]) -> str | None:
    """Say which row the run misread, although its file is unchanged."""
    for location, digest in files.digests.items():
        is_retyped = digest not in stored and _is_dataset(location)
        if is_retyped and (cell := find_retyped_cell(location, files.unused.get(location, []))):
            return cell
    return next(iter(files.misread_by_version_1.values()), None)


def _is_dataset(location: str) -> bool:
    is_generated = location.startswith(("builtin/", "made/"))
    return bool(local_folder(location)) or not (is_generated or Path(location).exists())
