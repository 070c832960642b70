"""Usable replies on disk, so that none is paid for twice."""

import json
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any

from datamodules.client.replies import Reply
from datamodules.errors import InputError
from datamodules.stored_formats import FORMAT_VERSIONS

CACHE_FORMAT = FORMAT_VERSIONS["reply_cache"]


@dataclass(frozen=True)
class ReplyCache:
    """One file for each reply, named by a hash of the format's version, the server's URL and the request.

    Args:
        folder: Where the files are.
        urls: Where the server has been. New replies are stored under the last.
    """

    folder: Path
    urls: Sequence[str]

    def find(self, request: dict[str, Any]) -> Iterator[Reply]:
        self._adopt_version_1(request)
        for path in [*(self._path(CACHE_FORMAT, url, request) for url in self.urls), self._path(1, request)]:
            try:
                stored = json.loads(path.read_bytes())
                reply = Reply(str(stored["text"]), "cut_off" if stored.get("cut") else None)
            except (OSError, ValueError, KeyError, TypeError):  # absent, or damaged
                continue
            yield reply

    def store(self, request: dict[str, Any], reply: Reply) -> None:
        path = self._path(CACHE_FORMAT, self.urls[-1], request)
        partial = path.with_suffix(f".{os.getpid()}.{threading.get_ident()}.partial")
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            partial.write_text(json.dumps({"text": reply.text}))
            partial.replace(path)
        except OSError as error:
            fix = "Free some space, or name another folder as the teacher's or judge's cache_path"
            raise InputError(f"Cannot keep replies in {self.folder}: {error.strerror}. {fix}.") from error

    def _adopt_version_1(self, request: dict[str, Any]) -> None:
        """Move a reply cached in format 1 to the current format.

        Such a file does not say who wrote it. It becomes the reply of the first server that is asked the same.
        """
        path = self._path(CACHE_FORMAT, self.urls[-1], request)
        if not path.exists():
            with suppress(OSError):  # there is none, or the folder is read-only and `find` reads it in place
                self._path(1, request).rename(path)

    def _path(self, *key: object) -> Path:
        return self.folder / f"{sha256(json.dumps(key).encode()).hexdigest()}.json"
