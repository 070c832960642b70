"""Runs of format version 1, which name no split rule and record no trained rows."""

from collections.abc import Collection
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import yaml

from datamodules import InputError
from datamodules.batching import ChatFormat
from datamodules.fingerprints import Fingerprints
from datamodules.hub import digest_as_loaded, find_retyped_cell, local_folder
from datamodules.planning.datamodule import PlanDataModule
from datamodules.ppo import PromptDataModule
from datamodules.records import Files
from datamodules.reward import PreferenceDataModule
from datamodules.sft import SFTDataModule
from datamodules.tom import ToMDataModule
from recipes.runtime.run_folder import RunFolder
from recipes.runtime.version1_configs import FLAGS_OF_VERSION_1

_DATA_TYPES: dict[str, Any] = {
    "sft": SFTDataModule,
    "reward": PreferenceDataModule,
    "ppo": PromptDataModule,
    "costom": ToMDataModule,
    "plansformer": PlanDataModule,
}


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

    def _read_fingerprints(self, chat: ChatFormat) -> Fingerprints | None:
        """Return the fingerprints of the run's training split, or None if its files have changed, are gone or were
        misread.
        """
        about = self.folder.about
        try:
            data = _DATA_TYPES[about["recipe"]](chat, **self.data_flags)
            data.fitting = True
            fingerprints: Fingerprints = data.training_fingerprints()
        except InputError:
            return None
        stored = set(about["data"].values())
        unchanged = set(upgrade_digests(data.files.digests, stored).values()) <= stored
        return fingerprints if unchanged and not find_misread_row(data.files, stored) else None


def upgrade_digests(digests: dict[str, str], stored: Collection[str]) -> dict[str, str]:
    """Return the digests as version 1 took them.

    It hashed the rows of a folder or a hub id as `datasets` had typed them.
    """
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
