"""The same rows, however they are packed."""

import gzip
import hashlib
import json

import datasets
import pyarrow
import pyarrow.parquet
import pytest

from datamodules import InputError
from datamodules.hub import digest_as_loaded, find_retyped_cell
from datamodules.locations import absolute_location, read_rows
from datamodules.records import Files

# Texts that a parser which guesses types would change.
ROWS = [
    {"prompt": "NA", "completion": "00501"},
    {"prompt": "2024-01-02", "completion": "1.50"},
    {"prompt": "null", "completion": "1e3"},
    {"prompt": "TRUE", "completion": ""},
]


@pytest.fixture(autouse=True)
def own_datasets_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path_factory.mktemp("datasets"))


def as_jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def as_csv(rows, separator=","):
    return "".join(separator.join(cells) + "\r\n" for cells in [rows[0], *(row.values() for row in rows)]).encode()


def as_parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), sink := pyarrow.BufferOutputStream())
    return sink.getvalue().to_pybytes()


def write(folder, contents):
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def read(location, files=None):
    return [row for _, row in read_rows(files or Files(), str(location))]


PARTS = {"part-00000.snappy.parquet": as_parquet(ROWS[:3]), "part-00001.snappy.parquet": as_parquet(ROWS[3:])}
PACKINGS = {
    "gzip": ("a.JSONL.gz", {"a.JSONL.gz": gzip.compress(as_jsonl(ROWS))}),
    "a glob": ("a-*.*", {"a-1.csv": as_csv(ROWS[:1]), "a-2.jsonl": as_jsonl(ROWS[1:]), "b.csv": as_csv(ROWS)}),
    "brackets in a name": ("a[1].csv", {"a[1].csv": as_csv(ROWS), "a1.csv": as_csv(ROWS[:1])}),
    "Excel's separator line": ("a.csv", {"a.csv": "\ufeffsep=;\r\n".encode() + as_csv(ROWS, ";")}),
    "another declared separator": ("a.csv", {"a.csv": b"sep=|\r\n" + as_csv(ROWS, "|")}),
    "a CSV in a folder": ("set", {"set/train.csv": as_csv(ROWS)}),
    "Excel's CSV in a folder": ("set", {"set/rows.csv": "\ufeff".encode() + as_csv(ROWS, ";")}),
    "gzip in a folder": ("set", {"set/train.jsonl.gz": gzip.compress(as_jsonl(ROWS))}),
    "Parquet parts": ("set", {f"set/{name}": part for name, part in PARTS.items()}),
    "Spark's folder": ("a.parquet", {f"a.parquet/{name}": part for name, part in (PARTS | {"_SUCCESS": b""}).items()}),
    "splits and slices": (
        "set:train[:50%]+test",
        {"set/train.csv": as_csv(ROWS), "set/test.csv": as_csv(ROWS[2:])},
    ),
}


@pytest.mark.parametrize(("location", "contents"), PACKINGS.values(), ids=PACKINGS)
def test_every_packing_gives_the_same_texts(tmp_path, location, contents):
    write(tmp_path, contents)
    assert read(tmp_path / location) == ROWS


@pytest.mark.parametrize("location", ["set/*.csv", "set:train[:4]", "set/train.csv"])
def test_a_location_made_absolute_gives_its_rows_from_another_folder(tmp_path, monkeypatch, location):
    write(tmp_path, {"work/set/train.csv": as_csv(ROWS)})
    monkeypatch.chdir(tmp_path / "work")
    absolute = absolute_location(location)
    assert absolute_location("owner/name:train") == "owner/name:train"
    monkeypatch.chdir(tmp_path)
    assert read(absolute) == ROWS


def test_a_folder_that_save_to_disk_wrote_gives_its_splits(tmp_path):
    train, test = datasets.Dataset.from_list(ROWS), datasets.Dataset.from_list(ROWS[:1])
    train.save_to_disk(tmp_path / "one")
    datasets.DatasetDict(train=train, test=test).save_to_disk(tmp_path / "two")
    assert read(tmp_path / "one") == read(tmp_path / "two") == ROWS
    assert read(tmp_path / "two:test") == ROWS[:1]
    with pytest.raises(InputError, match="has no split 'dev', only train, test"):
        read(tmp_path / "two:dev")


def test_a_named_kind_of_file_holds_for_a_folders_files(tmp_path):
    write(tmp_path, {"test.txt": as_csv(ROWS)})
    assert [row for _, row in read_rows(Files(), f"{tmp_path}:test", "csv")] == ROWS


def test_a_csv_on_the_hub_keeps_its_texts(tmp_path, monkeypatch):
    write(tmp_path, {"train.csv": as_csv(ROWS)})
    builder = datasets.load_dataset_builder(str(tmp_path))
    monkeypatch.setattr("datasets.load_dataset_builder", lambda name, subset: builder)
    assert read("owner/name") == ROWS


def test_a_subset_is_found_by_the_folders_card(tmp_path):
    card = "---\nconfigs:\n- config_name: a\n  data_files: a.csv\n- config_name: b\n  data_files: b.csv\n---\n"
    write(tmp_path, {"README.md": card.encode(), "a.csv": as_csv(ROWS[:1]), "b.csv": as_csv(ROWS)})
    assert read(f"{tmp_path}:b:train") == ROWS


@pytest.mark.parametrize("names", [("train.jsonl", "more.jsonl"), ("a.jsonl", "b.csv")])
def test_a_folders_files_that_are_not_read_are_named(tmp_path, caplog, names):
    write(tmp_path, {names[0]: as_jsonl(ROWS), names[1]: as_jsonl(ROWS)})
    assert read(tmp_path) == ROWS
    assert f"not read: {names[1]}." in caplog.text


def test_a_text_file_has_a_row_for_each_line(tmp_path):
    write(tmp_path, {"a.txt": '\ufeff"Yes," she said.\r\n\r\n  007\u2028NA\r\n'.encode()})
    assert read(tmp_path / "a.txt") == [{"text": '"Yes," she said.'}, {"text": "  007\u2028NA"}]


def test_a_folders_digest_follows_its_text_and_that_of_version_1_can_be_had(tmp_path):
    def digest(code):
        write(tmp_path, {"train.csv": f"code,text\n{code},a\n".encode()})
        read(tmp_path, files := Files())
        return files.digests[str(tmp_path)]

    assert digest("501") != digest("00501") == digest("00501")
    assert digest_as_loaded(str(tmp_path)) == hashlib.sha256(b"{'code': 501, 'text': 'a'}").hexdigest()
    assert find_retyped_cell(str(tmp_path), unused=[]).endswith("line 2 had '501' for its code, '00501'")
    assert find_retyped_cell(str(tmp_path), unused=["code"]) is None


@pytest.mark.parametrize(
    ("location", "contents", "cause"),
    [
        ("*.jsonl", {}, "No file matches"),
        ("a.jsonl.gz", {"a.jsonl.gz": gzip.compress(as_jsonl(ROWS))[:-9]}, "damaged, or is not a gzip file"),
        ("a.txt.gz", {"a.txt.gz": gzip.compress(b"a" * 2**21)}, "over 1 MiB. Raise GLASSFIT_MAX_UNPACKED_MB"),
        ("a.txt", {"a.txt": as_jsonl(ROWS)}, "looks like a table"),
        ("a.txt", {"a.txt": as_csv(ROWS, "\t")}, "looks like a table"),
        ("a.csv", {"a.csv": b"sep=;\r\na;b\r\n1;2;3\r\n"}, "line 3: 3 cells"),
        ("set", {"set/train.csv": b"a,b\n1,2,3\n"}, r"train\.csv, line 2: 3 cells"),
        ("set", {"set/test.csv": as_csv(ROWS)}, "has no split 'train', only test"),
    ],
    ids=range(8),
)
def test_a_location_that_cannot_be_read_is_named_with_its_cause(tmp_path, monkeypatch, location, contents, cause):
    monkeypatch.setenv("GLASSFIT_MAX_UNPACKED_MB", "1")
    write(tmp_path, contents)
    with pytest.raises(InputError, match=cause):
        read(tmp_path / location)
