"""Files are parsed a part at a time, to the same rows and the same messages as when they are parsed whole."""

import json
import re
import tracemalloc
from pathlib import Path
from unittest.mock import patch

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from datamodules import InputError
from datamodules.locations import read_rows
from datamodules.records import Files
from datamodules.reward import PreferenceDataModule
from datamodules.sft import SFTDataModule
from datamodules.tables import json_rows

SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner), max_leaves=5
)
ROWS = st.lists(st.dictionaries(st.text(max_size=3), VALUES, max_size=3), max_size=5)


def parse(text, block):
    with patch("datamodules.json_stream.BLOCK_CHARACTERS", block):
        return list(json_rows(text.encode(), "a"))


@given(ROWS, st.integers(1, 40), st.sampled_from([None, 2]), st.booleans())
def test_json_reads_alike_wherever_its_blocks_end(rows, block, indent, ensure_ascii):
    array = json.dumps(rows, indent=indent, ensure_ascii=ensure_ascii)
    assert parse(array, block) == [(f"a, row {number}", row) for number, row in enumerate(rows, 1)]
    lines = "\r\n\r\n".join(json.dumps(row, ensure_ascii=ensure_ascii) for row in rows)
    assert parse(lines, block) == [(f"a, line {2 * number + 1}", row) for number, row in enumerate(rows)]


@pytest.mark.parametrize("block", [1, 7, 50, 10_000])
@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("fault", [('"b": 7}', '"b": 7,}'), ('"b": 7}', '"b": 7} {}'), ("salt 7", "sa\tlt"), ("]", "")])
def test_a_fault_in_json_is_placed_where_pythons_own_parser_places_it(block, indent, fault):
    text = json.dumps([{"a": f"salt {n}", "b": n} for n in range(10)], indent=indent)
    text = re.sub(r"(\d)\s*}", r"\1}", text).replace(*fault)
    with pytest.raises(json.JSONDecodeError) as whole:
        json.loads(text)
    with pytest.raises(InputError, match=f"line {whole.value.lineno}, column {whole.value.colno}\\)"):
        parse(text, block)


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


TEXT = "rope " * 1000
WRITERS = {
    "a.jsonl": lambda path, count: path.write_text(f'{{"text": "{TEXT}"}}\n' * count),
    "a.json": lambda path, count: path.write_text(json.dumps([{"text": TEXT}] * count)),
    "a.csv": lambda path, count: path.write_text("text\n" + f"{TEXT}\n" * count),
    "a.txt": lambda path, count: path.write_text(f"{TEXT}\n" * count),
    "a.parquet": lambda path, count: pyarrow.parquet.write_table(pyarrow.table({"text": [TEXT] * count}), path),
}


@pytest.mark.parametrize("name", [*WRITERS, "folder/train.jsonl"])
def test_no_file_is_held_whole(tmp_path, name):
    (tmp_path / "folder").mkdir()
    WRITERS[f"a{Path(name).suffix}"](tmp_path / name, 6000)
    location = str(tmp_path / Path(name).parts[0])
    assert next(read_rows(Files(), location))[1] == {"text": TEXT}  # which also imports all that it needs
    assert peak_bytes(lambda: sum(1 for _ in read_rows(Files(), location))) < 6000 * len(TEXT) / 4


def test_a_parquet_column_that_is_not_used_is_named_and_never_unpacked(chat, tmp_path):
    table = pyarrow.table({"Ask": ["rope", "salt"], "output": ["a", "b"], "vector": [[0.5] * 99] * 2})
    for name, cells in {"nulls": [None] * 2, "blanks": ["", None], "tags": [[], []]}.items():
        table = table.append_column(name, [cells])
    pyarrow.parquet.write_table(table, path := tmp_path / "a.parquet")
    vector = pyarrow.parquet.read_metadata(path).row_group(0).column(2)
    with path.open("r+b") as file:
        file.seek(vector.dictionary_page_offset)
        file.write(b"\xff" * vector.total_compressed_size)
    with pytest.raises(InputError, match="damaged"):
        list(read_rows(Files(), str(path)))
    data = SFTDataModule(chat, path=str(path), val_fraction=0, columns={"instruction": "ask"})
    assert [example.texts for example in data.examples["train"]] == [["rope", "a"], ["salt", "b"]]
    assert data.files.unused == {str(path): ["vector"]}


def test_a_parquet_column_that_may_be_the_prompt_of_pairs_is_still_noticed(chat, tmp_path):
    row = {"input": "", "chosen": "I think so", "rejected": "I think not", "story": "Once there was a very long rope."}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), path := tmp_path / "a.parquet")
    with pytest.raises(InputError, match="story may be the prompt"):
        PreferenceDataModule(chat, path=str(path)).setup("fit")
