"""Data sets of the `datasets` library: a hub id, a folder laid out like one, or what `save_to_disk` wrote."""

import hashlib
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from datamodules.errors import InputError
from datamodules.labels import GROUP_COLUMNS
from datamodules.records import Files
from datamodules.rows import fold_keys
from datamodules.tables import KINDS, READERS, ColumnChoice, PlacedRows, file_rows, kind_of

DatasetRows = Callable[[ColumnChoice], PlacedRows]  # goes through the rows anew at each call
_DATASET = re.compile(r"(?P<name>.+?)(?::(?P<subset>[\w.-]+))??(?::(?P<split>[\w.+-]+|[\w+]+\[.*\][\w+]*))?")
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
_SAVED_MARKS = ("state.json", "dataset_dict.json")
_PARSER_SETTINGS = ("field", "column_names", "names", "skiprows", "sample_by", "header", "encoding", "quoting")


def open_dataset(files: Files, location: str, kind: str | None = None) -> DatasetRows:
    """Find the rows of `name`, `name:split` or `name:subset:split`, and record their digest.

    `datasets` finds each split's files, and our readers parse them: the library's own parsers guess types, so that
    00501 would become 501.0, and NA would vanish. `kind` stands in for the files' suffixes.
    """
    name, subset, split = _parse(location)
    with _naming_faults(location, name):
        if any((Path(name) / mark).is_file() for mark in _SAVED_MARKS):
            rows = _saved_rows(location, name, subset, split)
        else:
            rows = _parsed_rows(files, name, subset, split, kind) or _loaded_rows(location)
        files.digests[location] = _digest(rows)
    return rows


def digest_as_loaded(location: str) -> str:
    """Return the digest of the rows as `datasets` parses them, which is what a checkpoint of version 1 holds."""
    with _naming_faults(location, _parse(location)[0]):
        return _digest(_loaded_rows(location))


def find_retyped_cell(location: str, unused: Collection[str]) -> str | None:
    """Say which text of a used column `datasets` changes by guessing its type, as it did for a run of version 1."""
    with _naming_faults(location, _parse(location)[0]):
        loaded_rows = _loaded_rows(location)(list)
    for (place, row), (_, loaded) in zip(open_dataset(Files(), location)(list), loaded_rows, strict=False):
        typed = fold_keys(loaded)
        for column, cell in fold_keys(row).items():
            is_text = isinstance(cell, str) and column not in (*unused, *GROUP_COLUMNS, "label")
            if (
                is_text
                and isinstance(typed_cell := typed.get(column, ""), str | int | float)
                and str(typed_cell) != cell
            ):
                return f"{place} had {str(typed_cell)[:40]!r} for its {column}, {cell[:40]!r}"
    return None


def local_folder(location: str) -> str | None:
    """Return the folder that `name`, `name:split` or `name:subset:split` names, as it is written there, if there is
    one.
    """
    parts = _DATASET.fullmatch(location)
    return parts["name"] if parts and Path(parts["name"]).expanduser().is_dir() else None


def _parse(location: str) -> tuple[str, str | None, str]:
    parts = _DATASET.fullmatch(location)
    assert parts is not None
    folder = Path(parts["name"]).expanduser()
    if not folder.is_dir() and not _HUB_ID.fullmatch(parts["name"]):
        raise InputError(f"Cannot read {location}: there is no such file or folder, and a hub id is owner/name.")
    return str(folder) if folder.is_dir() else parts["name"], parts["subset"], parts["split"] or "train"


@contextmanager
def _naming_faults(location: str, name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # `datasets` raises the errors of the hub, the network and each file parser
        cause = " ".join(str(error.__cause__ or error).split())[:200]
        tried = "" if Path(name).is_dir() else " is no folder, and as a hub id"
        raise InputError(f"The data set {location}{tried} does not load: {cause}") from error


def _digest(rows: DatasetRows) -> str:
    """Return the digest of the rows, with all their columns."""
    digest = hashlib.sha256()
    for _, row in rows(list):
        digest.update(repr(row).encode())
    return digest.hexdigest()


def _numbered(location: str, rows: Iterable[Any]) -> PlacedRows:
    return ((f"{location}, row {number}", row) for number, row in enumerate(rows, 1))


def _loaded_rows(location: str) -> DatasetRows:
    import datasets  # slow to import, and most runs do not need it

    name, subset, split = _parse(location)
    loaded = datasets.load_dataset(name, subset, split=split)
    return lambda _: _numbered(location, loaded)


def _saved_rows(location: str, folder: str, subset: str | None, split: str) -> DatasetRows:
    import datasets

    if subset:
        raise InputError(f"{folder} was saved by save_to_disk, and has no subsets. Write {folder}:{split}.")
    saved = datasets.load_from_disk(folder)
    splits = saved if isinstance(saved, datasets.DatasetDict) else {"train": saved}
    select = _selector(folder, split, splits, len)
    return lambda _: _numbered(location, select(iter))


def _parsed_rows(files: Files, name: str, subset: str | None, split: str, kind: str | None) -> DatasetRows | None:
    """Return the rows of a folder's files, or of the hub's CSV files. None where `datasets` must parse them itself."""
    import datasets

    builder = datasets.load_dataset_builder(name, subset)
    config = builder.config
    local = Path(name).is_dir()
    defaults = type(config)()
    customised = any(getattr(config, key, None) != getattr(defaults, key, None) for key in _PARSER_SETTINGS)
    if not config.data_files or customised or not (local or builder.name == "csv"):
        return None
    parts = {str(key): list(paths) for key, paths in config.data_files.items()}
    if any(kind_of(Path(path)) not in KINDS for paths in parts.values() for path in paths):
        return None
    if local and len(builder.BUILDER_CONFIGS) <= 1:
        _report_stray_files(files, Path(name), {Path(path).resolve() for paths in parts.values() for path in paths})

    def read_split(choose_columns: ColumnChoice, paths: list[str]) -> PlacedRows:
        fetched = paths if local else datasets.DownloadManager().download(paths)
        for path, copy in zip(paths, fetched, strict=True):
            yield from file_rows(Path(copy), path, kind, choose_columns)

    select = _selector(name, split, parts, lambda paths: sum(1 for _ in read_split(list, paths)))
    return lambda choose_columns: select(partial(read_split, choose_columns))


def _selector(
    name: str, spec: str, splits: Mapping[str, Any], count_rows: Callable[[Any], int]
) -> Callable[[Callable[[Any], Iterator[Any]]], Iterator[Any]]:
    """Return a function that yields the rows which a spec such as `train`, `train[:10%]` or `train+test` names.

    It takes the function that reads one of `splits`.
    """
    import datasets

    spec = "+".join(splits) if spec == "all" and spec not in splits else spec
    wanted = [part.partition("[")[0].strip() for part in spec.split("+")]
    if missing := [split for split in wanted if split not in splits]:
        raise InputError(
            f"{name} has no split {missing[0]!r}, only {', '.join(splits)}. Write {name}:{next(iter(splits))}, "
            "or name its files with a glob."
        )
    is_sliced = "[" in spec
    sizes = {split: count_rows(splits[split]) if is_sliced else sys.maxsize for split in wanted}
    spans = datasets.ReadInstruction.from_spec(spec).to_absolute(sizes)

    def select(read_split: Callable[[Any], Iterator[Any]]) -> Iterator[Any]:
        return chain.from_iterable(islice(read_split(splits[span.splitname]), span.from_, span.to) for span in spans)

    return select


def _report_stray_files(files: Files, folder: Path, in_splits: set[Path]) -> None:
    """Name the tables that `datasets` gives to no split, such as extra.jsonl beside train.jsonl."""
    tables = [path for path in sorted(folder.rglob("*")) if kind_of(path) in READERS and path.is_file()]
    names = [path.relative_to(folder) for path in tables if path.resolve() not in in_splits]
    visible = [name for name in names if not any(part.startswith((".", "_")) for part in name.parts)]
    if stray := [str(name) for name in visible if not name.name.startswith("dataset_info")]:
        listed = ", ".join(stray[:5]) + (f" and {len(stray) - 5} more" if len(stray) > 5 else "")
        files.warn(f"{folder}: Files in no split, and not read: {listed}. A glob reads any files.")
