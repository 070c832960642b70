"""Checksummed downloads of public data from the repositories of its makers."""

import os
from dataclasses import dataclass
from pathlib import Path

import pooch

from datamodules.errors import InputError, setting

ORIGIN = "https://raw.githubusercontent.com"


def cache_folder() -> Path:
    """Return the folder in which downloads, plans and a teacher's replies are kept."""
    return Path(os.environ.get("GLASSFIT_CACHE") or pooch.os_cache("glassfit"))


@dataclass(frozen=True)
class PublishedFile:
    """A public file that is downloaded once from a fixed commit, and checked against its checksum if that is known."""

    repository: str
    commit: str
    path: str
    sha256: str | None

    def fetch(self) -> Path:
        """Return the cached copy, downloading it first if it is missing or damaged."""
        url = f"{os.environ.get('GLASSFIT_DATA_MIRROR', ORIGIN)}/{self.repository}/{self.commit}/{self.path}"
        folder = cache_folder() / self.repository / self.commit
        advice = f"Download it yourself and pass {setting('data.path')}."
        checksum = self.sha256 and f"sha256:{self.sha256}"
        try:
            return Path(pooch.retrieve(url, checksum, fname=Path(self.path).name, path=folder))
        except OSError as error:
            raise InputError(f"Cannot download {url} ({type(error).__name__}). {advice}") from error
        except ValueError as error:
            raise InputError(f"{url} does not have the published checksum. {advice}") from error
