"""The files of a model or an adapter: a local folder, or one commit of a repository on the hub."""

import json
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

from huggingface_hub import _CACHED_NO_EXIST, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
from transformers.utils.hub import cached_files

from datamodules import InputError
from datamodules.errors import setting
from modules.backbone.loading import loading

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # in the order in which transformers looks for them


@dataclass(frozen=True)
class Repository:
    """Where a model's files are: `name` is a folder's absolute path, or a hub id together with its `commit`."""

    name: str
    commit: str | None = None

    @classmethod
    def open(cls, name: str, revision: str | None = None) -> "Repository":
        """Resolve a branch or a tag to its commit, so that all later reads get the same files."""
        folder = Path(name).expanduser()
        if folder.exists():
            if revision:
                raise InputError(
                    f"{name} is a local folder, which has no revisions. Pass {setting('model.revision', None)}."
                )
            return cls(str(folder.resolve()))
        with loading(name):
            try:
                path = hf_hub_download(name, "config.json", revision=revision)
            except EntryNotFoundError:
                path = hf_hub_download(name, "adapter_config.json", revision=revision)
        return cls(name, Path(path).parent.name)  # the cache names a snapshot's folder after its commit

    def find(self, filename: str) -> Path | None:
        """Return the local path of a file, downloaded if need be, or None if the repository has no such file."""
        if self.commit is None:
            path = Path(self.name, filename)
            return path if path.is_file() else None
        if try_to_load_from_cache(self.name, filename, revision=self.commit) is _CACHED_NO_EXIST:
            return None
        with loading(self.name):
            try:
                return Path(hf_hub_download(self.name, filename, revision=self.commit))
            except LocalEntryNotFoundError as error:
                status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
                # A mirror may answer with a bare 404. Without any answer, the cache holds all that there is.
                if status not in (None, HTTPStatus.NOT_FOUND):
                    raise
                return None
            except EntryNotFoundError:
                return None

    def weight_files(self) -> list[Path]:
        """Return the files from which transformers loads a whole model."""
        for filename in _WEIGHT_FILES:
            if path := self.find(filename):
                return [path]
            if index := self.find(f"{filename}.index.json"):
                shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
                return [Path(shard) for shard in cached_files(self.name, shards, revision=self.commit) or []]
        return []
