"""The folder that holds all of a run. Its files appear whole or not at all."""

import errno
import json
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

import yaml
from filelock import FileLock, Timeout

from datamodules import InputError
from datamodules.stored_formats import FORMAT_VERSIONS, require_known_format
from modules.backbone import ModelSource
from recipes.runtime.changeable_settings import defining_settings, require_same_training
from recipes.runtime.machine import describe_machine
from recipes.runtime.report import Plot, Table, render_report

T = TypeVar("T")
CHECKPOINTS = "checkpoints"
LOCK = ".lock"
NAMED_CHECKPOINTS = ("last", "best")
_UNWRITABLE = re.compile(
    "|".join(map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES)))
)


class RunFolder:
    """The folder of one run. It is locked while the run writes, and each file appears whole or not at all."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock: FileLock | None = None

    @classmethod
    def new(cls, path: str | None, recipe: str) -> "RunFolder":
        """Return a new run's folder, by default under runs/. It is made at the first write."""
        if path is None:
            return cls(Path("runs", f"{recipe}-{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"))
        return cls(Path(path).expanduser())

    @classmethod
    def earlier(cls, path: str | None) -> "RunFolder":
        """Return the folder of a run that has begun."""
        if path is None:
            raise InputError("--ckpt_path last or best needs the --run_dir of the run.")
        folder = Path(path).expanduser()
        if not (folder / "config.yaml").is_file():
            raise InputError(f"There is no run in {folder}. Check --run_dir, or start anew without --ckpt_path.")
        run = cls(folder)
        require_known_format("run", run.about["format_version"], folder)
        run.read("config.yaml", lambda text: dict(yaml.safe_load(text)))
        return run

    @property
    def about(self) -> dict[str, Any]:
        return self.read("run.json", json.loads)

    def read(self, name: str, parse: Callable[[str], T]) -> T:
        try:
            return parse((self.path / name).read_text("utf-8-sig"))
        except (ValueError, TypeError, KeyError, yaml.YAMLError) as error:
            raise InputError(
                f"{self.path / name} is damaged. Restore it, or start anew in another --run_dir."
            ) from error

    def read_rows(self, name: str) -> list[Any]:
        return self.read(name, lambda text: [json.loads(line) for line in text.split("\n") if line])

    def holds(self, recipe: str, subcommand: str) -> bool:
        """Return whether such a run has begun here."""
        if not (self.path / "config.yaml").is_file():
            return False
        run = self.earlier(str(self.path)).about
        return (run["recipe"], run["subcommand"]) == (recipe, subcommand)

    def require_empty(self, flag: str = "--run_dir") -> None:
        if self.path.is_file() or any(entry.name != LOCK for entry in self.path.glob("*")):
            self._require_free()
            resume = ", or resume there with --ckpt_path last" if self.checkpoint("last").exists() else ""
            raise InputError(f"{self.path} is not an empty folder. Choose another {flag}{resume}.")

    def claim(self, *, new: bool = False) -> None:
        """Keep other processes from writing here until `release`, or until this process ends, however it does.

        Args:
            new: Whether the folder must also be empty. Another run may have come and gone since that was first checked.
        """
        if self._lock is None:
            self._lock = self._acquire()
        if new:
            self.require_empty()

    def release(self) -> None:
        if self._lock:
            self._lock.release()
            self._lock = None

    @property
    def in_use(self) -> bool:
        """Whether another process has claimed the folder."""
        if self._lock or not (self.path / LOCK).is_file():
            return False
        try:
            with FileLock(self.path / LOCK, blocking=False):
                return False
        except Timeout:
            return True

    def _require_free(self) -> None:
        if self.in_use:
            raise self._taken

    @property
    def _taken(self) -> InputError:
        return InputError(f"Another process is running in {self.path}. Wait for it, or choose another --run_dir.")

    def _acquire(self) -> FileLock:
        lock = FileLock(self.path / LOCK, blocking=False)
        try:
            with _naming_write_faults(self.path):
                self.path.mkdir(parents=True, exist_ok=True)
                lock.acquire()
        except Timeout as error:
            raise self._taken from error
        return lock

    def checkpoint(self, which: str) -> Path:
        return self.path / CHECKPOINTS / f"{which}.ckpt"

    def find_checkpoint(self, which: str) -> Path:
        if not (path := self.checkpoint(which)).is_file():
            why = "It is kept with --checkpoint.export best" if which == "best" else "The run has saved none"
            raise InputError(f"There is no {path}. {why}.")
        return path

    @property
    def ended_before_saving(self) -> bool:
        return not (self.checkpoint("last").exists() or (self.path / "results.json").exists())

    def require_same_run(self, config: str) -> None:
        """Refuse to resume with another model, optimiser, seed or split: the folder would describe neither run."""
        if (self.path / "config.yaml").exists():
            require_same_training(self.read("config.yaml", defining_settings), defining_settings(config))

    def snapshot(self) -> Callable[[], None]:
        """Return a function that takes back what a run writes before its first step."""
        paths = [self.path / name for name in ("config.yaml", "run.json", "metrics.csv", "tensorboard", LOCK)]
        absent = [path for path in paths if not path.exists()]
        texts = {path.name: path.read_bytes().decode() for path in paths[:-1] if path.is_file()}

        def undo() -> None:
            for name, text in texts.items():
                self.write_text(name, text)
            self.release()
            for path in absent:
                _remove(path)

        return undo

    def begin(
        self, recipe: str, subcommand: str, model: ModelSource | None, digests: dict[str, str], config: str
    ) -> None:
        run = {
            "format_version": FORMAT_VERSIONS["run"],
            "recipe": recipe,
            "subcommand": subcommand,
            **describe_machine(),
        }
        run |= {"model": {"name": model.name, "base": model.base, "revision": model.revision}} if model else {}
        self.write_json("run.json", run | {"data": digests})
        self.write_text("config.yaml", config)  # last, since it marks a run that has begun

    def write_report(
        self,
        title: str,
        lead: str,
        sections: Sequence[Table | Plot],
        name: str = "report.html",
        plots_in: str = "plots",
    ) -> None:
        """Write the report, and each of its plots as files in a folder beside it."""
        listed = filter(Path.is_file, (self.path / "config.yaml", self.path / "run.json"))
        html, plots = render_report(title, lead, sections, {path.name: path.read_text("utf-8") for path in listed})
        for file_name, content in plots.items():
            with RunFolder(self.path / plots_in).staged(file_name) as path:
                path.write_bytes(content)
        self.write_text(name, html)

    def subfolder(self, name: str) -> "RunFolder":
        """Return the first of name-1, name-2, ... that is free."""
        return RunFolder(next(path for number in count(1) if not (path := self.path / f"{name}-{number}").exists()))

    def write_text(self, name: str, text: str) -> None:
        with self.staged(name) as path, path.open("w", encoding="utf-8", newline="") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())

    def append_text(self, name: str, text: str) -> None:
        """Add to the end of a file. Unlike any other write here, a crash can leave it half done."""
        path = self.path / name
        with _naming_write_faults(path), path.open("a", encoding="utf-8", newline="") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())

    def write_json(self, name: str, content: Any) -> None:
        self.write_text(name, json.dumps(content, indent=2, ensure_ascii=False) + "\n")

    def write_rows(self, name: str, rows: Iterable[Any]) -> None:
        """Write JSON Lines. A value that JSON has no form for, such as a Parquet file's date, becomes text."""
        self.write_text(name, "".join(json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in rows))

    def write_csv(self, name: str, columns: Sequence[str], rows: Iterable[Sequence[float]]) -> None:
        self.write_text(name, "".join(",".join(map(str, row)) + "\n" for row in [columns, *rows]))

    @contextmanager
    def staged(self, name: str) -> Iterator[Path]:
        """Yield a path at which to make a file or a folder. It takes the place of `name` only once it is complete."""
        target = self.path / name
        partial = self.path / f".{name}.partial"
        old = self.path / f".{name}.old"
        try:
            with _naming_write_faults(target):
                self.path.mkdir(parents=True, exist_ok=True)
                _remove(partial)
                yield partial
                _share_like_other_files(partial)
                if target.is_dir():
                    _remove(old)
                    target.rename(old)
                partial.replace(target)
                _remove(old)
        finally:
            with suppress(OSError):
                _remove(partial)


@contextmanager
def _naming_write_faults(target: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # torch and safetensors wrap the system's error in types of their own
        if cause := _UNWRITABLE.search(f"{error} {error.__context__}"):
            raise InputError(f"Cannot write {target}: {cause[0]}. What was saved before is whole.") from error
        raise


def _share_like_other_files(path: Path) -> None:
    """Give files the permissions that the umask allows, since safetensors writes for the owner alone."""
    os.umask(mask := os.umask(0o077))
    for file in filter(Path.is_file, [path, *path.glob("**/*.safetensors")]):
        with suppress(PermissionError):  # not every file system has modes
            file.chmod(0o666 & ~mask)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
