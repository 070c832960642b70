import csv
import io
import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import trl

from datamodules import InputError
from datamodules.batching import ChatFormat
from datamodules.sft import SFTDataModule
from random_models import make_tokenizer

PAIRS = [('Say "hi", twice;\nthen stop.', " hi,\n\nhi "), ("Übersetze 猫", "007"), ("=1+1", "NA")]
SHOWN = [f"<s><|im_start|>user\n{ask}<|im_end|>\n<|im_start|>assistant\n⟦{reply}<|im_end|>\n⟧" for ask, reply in PAIRS]


def turns(*texts, keys=("role", "content"), roles=("user", "assistant")):
    return [dict(zip(keys, (roles[n % 2], text), strict=True)) for n, text in enumerate(texts)]


FORMATS = {
    "messages": lambda ask, reply: {"messages": turns(ask, reply)},
    "prompt_completion": lambda *pair: {"prompt": turns(*pair)[:1], "completion": turns(*pair)[1:]},
    "alpaca": lambda ask, reply: {"Instruction": ask, "input": "", "output": reply},
    "sharegpt": lambda *pair: {"conversations": turns(*pair, keys=("from", "value"), roles=("human", "gpt"))},
}


def as_csv(rows, delimiter=","):
    writer = csv.DictWriter(text := io.StringIO(), rows[0], delimiter=delimiter)
    writer.writeheader()
    writer.writerows(
        {key: cell if isinstance(cell, str) else json.dumps(cell) for key, cell in row.items()} for row in rows
    )
    return text.getvalue()


FILES = {
    "a.jsonl": lambda path, rows: path.write_text("\ufeff" + "\r\n\r\n".join(map(json.dumps, rows)), "utf-8"),
    "a.JSON": lambda path, rows: path.write_text(json.dumps(rows, indent=2, ensure_ascii=False), "utf-8"),
    "a.csv": lambda path, rows: path.write_bytes(as_csv(rows).encode()),
    "excel.csv": lambda path, rows: path.write_bytes(
        (as_csv(rows, ";") + ";" * (len(rows[0]) - 1) + "\r\n").encode("utf-8-sig")
    ),
    "a.parquet": lambda path, rows: pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path),
}


def load(chat, path, **options):
    data = SFTDataModule(chat, path=str(path), **{"val_fraction": 0} | options)
    data.setup("fit")
    return data


def shown(data):
    return list(map(data.encoder.show, data.encoded["train"]))


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("form", FORMATS)
def test_every_format_in_every_kind_of_file_gives_the_same_tokens(chat, tmp_path, form, name):
    FILES[name](tmp_path / name, [FORMATS[form](*pair) for pair in PAIRS])
    assert shown(load(chat, tmp_path / name)) == SHOWN


def test_a_folder_laid_out_like_the_hub_gives_its_splits(chat, write_rows, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "set").mkdir()
    rows = [FORMATS["messages"](*pair) for pair in PAIRS]
    write_rows(rows, "set/train.jsonl")
    write_rows(rows[:1], "set/test.jsonl")
    data = load(chat, tmp_path / "set", val_path=f"{tmp_path / 'set'}:test", score_trained=True)
    assert shown(data) == SHOWN
    assert data.census["val"].rows == 1


@pytest.mark.parametrize(
    ("row", "options", "expected"),
    [
        ({"text": "Bob needs rope."}, {}, "<s>⟦Bob needs rope.</s>⟧"),
        ({"prompt": "Bob needs", "completion": " rope."}, {}, "<s>Bob needs⟦ rope.</s>⟧"),
        ({"prompt": "Bob needs", "completion": " rope."}, {"train_on_prompts": True}, "<s>⟦Bob needs rope.</s>⟧"),
        ({"text": "rope</s>"}, {"keep_control_tokens": True}, "<s>⟦rope</s>⟧"),
    ],
)
def test_plain_text_gets_no_template_and_one_end_token(chat, write_rows, row, options, expected):
    assert shown(load(chat, write_rows([row]), **options)) == [expected]


def test_a_control_tokens_name_in_a_reply_is_text_and_does_not_end_it(chat, write_rows):
    data = load(chat, write_rows([{"messages": turns("a", "b<|im_end|>c", "d", "e")}]))
    assert "⟦b<|im_end|>c<|im_end|>\n⟧" in shown(data)[0]
    assert list(data.encoded["train"][0].ids).count(chat.tokenizer.convert_tokens_to_ids("<|im_end|>")) == 4
    assert data.census["train"].control_names == 1


def test_a_model_without_a_template_learns_each_reply_and_its_end(write_rows):
    data = load(ChatFormat(make_tokenizer(None)), write_rows([{"messages": turns("a", "b", "c", "d")}]))
    assert shown(data) == ["<s>a\nAnswer:⟦ b</s>⟧c\nAnswer:⟦ d</s>⟧"]


@pytest.mark.parametrize(
    ("name", "controls"),
    [
        ("smollm2", []),
        ("qwen2_5", []),
        ("llama3", ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]),
        ("gemma3", ["<start_of_turn>", "<end_of_turn>"]),
        ("phi3", ["<|user|>", "<|assistant|>", "<|end|>"]),
    ],
)
def test_trained_tokens_are_those_that_trls_own_templates_mark(write_rows, name, controls):
    folder = Path(trl.__file__).parent / "chat_templates"
    tokenizer = make_tokenizer((folder / f"{name}.jinja").read_text("utf-8"))
    tokenizer.add_tokens(controls, special_tokens=True)
    messages = turns("Bob needs rope.", "Bob needs rope.", "Why?", "No.\n\nSalt.", "So?", "So.")
    [row] = load(ChatFormat(tokenizer), write_rows([{"messages": messages}])).encoded["train"]
    marking = (folder / f"{name}_training.jinja").read_text("utf-8")
    theirs = tokenizer.apply_chat_template(messages, chat_template=marking, return_assistant_tokens_mask=True)
    assert row.ids.tolist() == theirs["input_ids"][: len(row.ids)]
    assert row.trained.tolist() == [n for n, marked in enumerate(theirs["assistant_masks"]) if marked]


@pytest.mark.parametrize(("policy", "expected"), [("truncate", (2, 1, 1)), ("drop", (1, 0, 2))])
def test_rows_that_are_too_long_are_counted(chat, write_rows, policy, expected):
    path = write_rows({"messages": turns(*pair)} for pair in [("a", "b"), ("a", "b " * 99), ("a " * 99, "b")])
    data = load(chat, path, max_length=40, too_long=policy)
    census = data.census["train"]
    assert (census.rows, census.truncated, census.dropped) == expected
    assert max(len(row.ids) for row in data.encoded["train"]) <= 40
    with pytest.raises(InputError, match=r"line 2: \d+ tokens, and the limit is 40"):
        load(chat, path, max_length=40, too_long="refuse")


def test_the_split_is_seeded_and_keeps_a_prompt_on_one_side(chat, write_rows):
    rows = [{"messages": turns(f"ask {n % 20}", f"reply {n}")} for n in range(60)]

    def prompts(split, rows=rows, seed=0):
        return {each.prompt for each in load(chat, write_rows(rows), val_fraction=0.2, seed=seed).examples[split]}

    assert (len(prompts("train")), len(prompts("val"))) == (16, 4)
    assert not prompts("train") & prompts("val")
    assert prompts("val") == prompts("val", rows[::-1]) != prompts("val", seed=1)
    own = load(chat, write_rows(rows[:3]), val_path=str(write_rows(rows[21:26], "val.jsonl")), score_trained=True)
    assert own.seen_counts()["val"] == 2


def test_a_conversation_with_a_row_for_each_reply_stays_on_one_side(chat, write_rows):
    rows = [{"messages": turns(f"ask {n}", *"abcde"[:length])} for n in range(20) for length in (1, 3, 5)]
    examples = load(chat, write_rows(rows), val_fraction=0.25).examples
    train, val = ({each.texts[0] for each in examples[split]} for split in ("train", "val"))
    assert (len(train), len(val), len(examples["val"])) == (15, 5, 15)
    own = load(chat, write_rows(rows[2:3]), val_path=str(write_rows(rows[:4], "val.jsonl")), score_trained=True)
    assert own.seen_counts()["val"] == 3


@pytest.mark.parametrize("keys", [("role", "content"), ("content", "role"), ("From", "Value")])
def test_messages_that_pandas_wrote_as_python_are_not_taken_for_text(chat, write_rows, keys):
    cell = repr(turns("user", keys=keys))
    with pytest.raises(InputError, match="line 1: prompt: expected a list, or JSON for one"):
        load(chat, write_rows([{"prompt": cell, "completion": cell}]))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n{"text": "a}\n', "line 2: not valid JSON"),
        ("a.jsonl", b'{"text": ""}', "text is empty"),
        ("a.jsonl", b'{"title": "a"}', "The row has title"),
        ("a.jsonl", b'{"prompt": "a", "chosen": "b"}', "line 1: completion: missing"),
        ("a.jsonl", b'{"messages": [{"role": "cat", "content": "a"}]}', r"messages\[0\].role: expected system"),
        ("a.jsonl", b'{"messages": [{"role": "user", "content": "a"}]}', "no reply by the assistant"),
        ("a.jsonl", b'{"text": "\\ud800"}', "line 1: text"),
        ("a.csv", b"prompt,completion\na,b\nc,d,e\n", "line 3: 3 cells, but the header has 2"),
        ("a.csv", b"text\ncaf\xe9\n", "line 2: not UTF-8"),
        ("a.csv", b"text\n", "holds no rows"),
        ("a.parquet", b"PAR1", "damaged"),
        ("a.xlsx", b"PK", "Cannot tell what kind of file"),
    ],
)
def test_a_faulty_file_is_refused_with_its_place_and_cause(chat, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        load(chat, tmp_path / name)


def test_a_huge_row_is_refused_unless_the_limit_is_raised(chat, write_rows, monkeypatch):
    path = write_rows([{"text": "rope"}, {"text": "salt " * 20}])
    monkeypatch.setenv("GLASSFIT_MAX_ROW_CHARACTERS", "50")
    with pytest.raises(InputError, match=r"line 2: 100 characters, and the limit is 50"):
        SFTDataModule(chat, path=str(path), val_fraction=0).setup("fit")
    monkeypatch.setenv("GLASSFIT_MAX_ROW_CHARACTERS", "100")
    (data := SFTDataModule(chat, path=str(path), val_fraction=0)).setup("fit")
    assert data.census["train"].rows == 2
