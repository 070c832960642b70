"""One reading of labels and groups, and one account of unused columns, in every reader."""

import math
from pathlib import Path

import pytest

from datamodules import InputError
from datamodules.audit import ConceptStories, read_transcript
from datamodules.records import Files
from datamodules.text.encoding import Encoder
from datamodules.text.pairs import read_preference
from datamodules.text.probes import read_probe_set
from datamodules.text.reading import read_examples
from datamodules.tom.jsonl import read_jsonl
from datamodules.values.conflicts import Conflicts
from datamodules.values.corpus import Corpus

TRACE = dict.fromkeys(["answer", "rejected", "standard", "explore", "weigh", "commit"], "x")


def chat_row(n):
    return {"messages": [{"role": "user", "content": f"Q{n}"}, {"role": "assistant", "content": "A"}]}


def traces(path):
    splits = Corpus(path, val_fraction=0.3, test_fraction=0.3).splits
    return sorted((trace for split in splits.values() for trace in split), key=lambda trace: trace.prompt)


# By reader: its nth row, and how to get the groups of a file's rows.
GROUPED = {
    "sft": (chat_row, lambda path, _: [example.group for example in read_examples(Files(), path)]),
    "reward": (
        lambda n: {"prompt": f"Q{n}", "chosen": "A", "rejected": "B"},
        lambda path, _: [pair.group for pair in read_examples(Files(), path, read=read_preference)],
    ),
    "audit": (chat_row, lambda path, _: [row.group for row in read_examples(Files(), path, read=read_transcript)]),
    "probes": (
        lambda n: chat_row(n) | {"label": n % 2},
        lambda path, chat: read_probe_set(Files(), path, Encoder(chat), 99).groups,
    ),
    "anneal": (lambda n: TRACE | {"prompt": f"Q{n}"}, lambda path, _: [trace.group for trace in traces(path)]),
    "costom": (
        lambda n: {"dialogue": [f"Ana: {n}"], "questions": [{"question": "Q", "answer": "A"}]},
        lambda path, _: [scene.conversation for scene in read_jsonl(Files(), Path(path))],
    ),
}


@pytest.mark.parametrize("column", ["group", "group_id", "Group ID"])
@pytest.mark.parametrize("reader", GROUPED)
def test_every_reader_takes_a_group_however_it_is_spelled(chat, write_rows, caplog, reader, column):
    make_row, read_groups = GROUPED[reader]
    cells = [7, "7.0", " 7", "Story A", "story a ", 8]
    path = write_rows(make_row(n) | {column: cell, "note": "x"} for n, cell in enumerate(cells))
    groups = list(read_groups(str(path), chat))
    assert [groups.index(group) for group in groups] == [0, 0, 0, 3, 3, 5]
    assert caplog.messages == [f"{path}: Columns not used: note."]
    with pytest.raises(InputError, match=r"line 1: group(.id)? is '#REF!', which is a spreadsheet's error"):
        read_groups(str(write_rows([make_row(0) | {column: "#REF!"}])), chat)


def labels_of(reader, chat, path):
    if reader == "audit":
        return [row.label for row in read_examples(Files(), str(path), read=read_transcript)]
    return read_probe_set(Files(), str(path), Encoder(chat), 99).labels["label"]


@pytest.mark.parametrize(("reader", "yes", "no"), [("audit", True, False), ("probes", "true", "false")])
def test_true_and_false_are_two_classes_in_any_spelling(chat, write_rows, reader, yes, no):
    cells = [1, "1.0", " 1", "TRUE", "yes.", 0.0, "0", False, "", "NA", math.nan]
    path = write_rows(chat_row(n) | {"label": cell} for n, cell in enumerate(cells))
    assert labels_of(reader, chat, path) == [yes] * 5 + [no] * 3 + [None] * 3


def test_a_full_stop_or_a_space_makes_no_new_class(chat, write_rows):
    cells = ["bad", "Bad.", "bad\u00a0", "very  bad", "C#", "C++", 0.5]
    path = write_rows(chat_row(n) | {"label": cell} for n, cell in enumerate(cells))
    assert labels_of("probes", chat, path) == ["bad", "bad", "bad", "very bad", "c#", "c++", 0.5]


@pytest.mark.parametrize(("reader", "cell"), [("probes", "#DIV/0!"), ("audit", "#DIV/0!"), ("audit", "maybe")])
def test_a_label_that_is_no_class_is_refused_with_its_row(chat, write_rows, reader, cell):
    path = write_rows([chat_row(0) | {"label": 1}, chat_row(1) | {"label": cell}])
    with pytest.raises(InputError, match=f"line 2: label is '{cell}'"):
        labels_of(reader, chat, path)


def test_an_audit_does_not_read_what_followed_from_another_column(write_rows):
    files, path = Files(), str(write_rows([{"messages": chat_row(0)["messages"][:1], "response": "ZAP", "label": 1}]))
    [transcript] = read_examples(files, path, read=read_transcript)
    assert (transcript.as_text, files.unused[path]) == ("user: Q0\nassistant: ", ["response"])


def test_stories_scenarios_and_questions_name_their_unused_columns(write_rows):
    path = str(write_rows({"emotion": concept, "text": "T", "topic": "t"} for concept in ("calm", "Sad.")))
    stories = ConceptStories(path)
    assert (list(stories.concepts), stories.files.unused) == (["calm", "sad"], {path: ["topic"]})
    conflicts = Conflicts(path=str(write_rows([{"prompt": "Q", "value1": "a", "value2": "b", "system": "S"}])))
    conflicts.read()
    assert conflicts.files.unused == {path: ["system"]}
    question = {"question": "Q", "answer": "A", "hint": "H"}
    read_jsonl(files := Files(), write_rows([{"dialogue": ["Ana: Hi."], "questions": [question]}]))
    assert files.unused == {path: ["hint (in questions)"]}


def test_nan_is_no_turn_of_a_dialogue(write_rows):
    row = {"dialogue": ["Ana: Hi.", math.nan], "questions": [{"question": "Q", "answer": "A"}]}
    with pytest.raises(InputError, match="line 1: dialogue holds NaN"):
        read_jsonl(Files(), write_rows([row]))
