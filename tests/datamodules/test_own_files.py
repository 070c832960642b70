import json
import re

import pytest

from datamodules import InputError
from datamodules.records import Files
from datamodules.tom import Question, ToMDataModule
from datamodules.tom.jsonl import read_jsonl

ROW = {
    "dialogue": ["Ana: Café\u2028first?", "Bo: No."],
    "questions": [{"question": "How many?", "answer": "2", "choices": ["1", "2"], "kind": "belief"}],
    "conversation": "7",
}
LINE = json.dumps(ROW, ensure_ascii=False)


def rows(count):
    return [ROW | {"conversation": str(n // 2), "dialogue": [f"Ana: {n}"]} for n in range(count)]


@pytest.mark.parametrize(
    "text",
    [
        f"{LINE}\n{LINE}",
        f"\ufeff{LINE}\r\n\r\n  \r\n{LINE}\r\n",
        json.dumps([ROW, ROW], indent=2),
        json.dumps(ROW, indent=2) * 2,
        LINE.replace("dialogue", "Dialogue").replace("answer", "ANSWER ").replace("belief", "Belief") * 2,
        LINE.replace('"2"', "2").replace('"7"', "7").replace("How many?", " How many? ") * 2,
        json.dumps([ROW | {"source": None, "id": 3}] * 2),
    ],
    ids=["clean", "windows", "array", "indented", "letter case", "numbers and spaces", "other keys"],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, text):
    (path := tmp_path / "own.jsonl").write_bytes(text.encode())
    expected = ("7", ("Ana: Café\u2028first?", "Bo: No."), (Question("How many?", "2", ("1", "2"), "belief"),))
    assert [(each.conversation, each.turns, each.questions) for each in read_jsonl(Files(), path)] == [expected] * 2


@pytest.mark.parametrize(
    ("broken", "message"),
    [
        (LINE[:-9], "not valid JSON"),
        ('"text"', "expected a JSON object"),
        ("[" * 100_000, "the JSON is nested too deeply"),
        (json.dumps(ROW | {"dialogue": []}), "dialogue: .*at least 1 item"),
        (json.dumps(ROW | {"dialogue": "Ana: Hi."}), "dialogue: .*valid list"),
        (json.dumps(ROW | {"questions": None}), "questions: missing"),
        (json.dumps(ROW | {"questions": [{"question": "Why?"}]}), r"questions\[0\].answer: missing"),
        (LINE.replace('"answer": "2"', '"answer": "3"'), r"questions\[0\]: the answer '3' is not among the choices"),
        (LINE.replace("choices", "choice"), r"questions\[0\]: found the key 'choice'; rename it to 'choices'"),
        (LINE.replace("conversation", "conversation_id"), "found the key 'conversation_id'"),
        (LINE.replace("belief", "control"), r"questions\[0\].kind: results already use"),
    ],
    ids=range(11),
)
def test_a_broken_row_is_named_with_its_cause(tmp_path, broken, message):
    (path := tmp_path / "own.jsonl").write_text(f"{LINE}\n\n{broken}\n{LINE}\n", encoding="utf-8")
    with pytest.raises(InputError, match=rf"own\.jsonl, line 3: {message}"):
        read_jsonl(Files(), path)


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"\n", "holds no rows"), (LINE.encode("utf-16"), "Save the file as UTF-8")],
    ids=["empty", "utf-16"],
)
def test_an_unreadable_file_is_named_with_its_cause(tmp_path, content, message):
    (path := tmp_path / "own.jsonl").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_jsonl(Files(), path)


def test_unnamed_rows_that_continue_one_another_are_one_conversation(write_rows):
    dialogues = [["A: 1", "B: 2"], ["A: 9"], ["A: 1"]]
    first, second, third = read_jsonl(
        Files(), write_rows({"dialogue": each, "questions": ROW["questions"]} for each in dialogues)
    )
    assert first.conversation == third.conversation != second.conversation


def test_an_unnamed_row_joins_the_named_one_that_continues_it(write_rows):
    path = write_rows([{"dialogue": ROW["dialogue"][:1], "questions": ROW["questions"]}, ROW])
    assert [scene.conversation for scene in read_jsonl(Files(), path)] == ["7", "7"]


def test_the_split_keeps_conversations_whole_whatever_the_order_of_rows(chat, write_rows):
    def sides(rows, seed=0):
        scenes = ToMDataModule(chat, "jsonl", str(write_rows(rows)), seed=seed).scenes
        return [{scene.conversation for scene in own} for own in scenes.values()]

    assert [len(side) for side in sides(rows(40))] == [14, 2, 4]
    assert sides(rows(40)) == sides(rows(40)[::-1]) != sides(rows(40), seed=1)


@pytest.mark.parametrize(
    ("split", "message"),
    [
        ({"train": [0, 1], "valid": [], "test": [1]}, "'1' is in both train and test"),
        ({"train": [0], "valid": [], "test": []}, "does not list '1'"),
        ({"train": [0, 1], "test": []}, "valid: missing"),
    ],
)
def test_a_split_file_must_put_each_conversation_on_one_side(chat, write_rows, split, message):
    data = ToMDataModule(chat, "jsonl", str(write_rows(rows(4))), str(write_rows([split], "split.json")))
    with pytest.raises(InputError, match=message):
        data.setup("fit")


def test_training_draws_other_rounds_each_epoch(chat, write_rows):
    rounds = [ROW | {"conversation": n // 5, "dialogue": ["Alice: So."] * (1 + n % 5)} for n in range(15)]
    options = {"val_fraction": 0, "test_fraction": 0, "max_rounds": 2, "swap_names": True}
    data = ToMDataModule(chat, "jsonl", str(write_rows(rounds)), **options)
    data.setup("fit")
    loader = data.train_dataloader()
    lengths = set()
    for epoch in range(6):
        loader.epoch = lambda epoch=epoch: epoch
        shares = list(loader)
        assert [share.batch.targets.owners.unique().tolist() for share in shares] == [[0, 1]] * 6
        assert all(len(share.batch.targets.tokens) == share.global_count for share in shares)
        lengths.add(tuple(sorted(len(share.batch.rows.sources) for share in shares)))
    assert len(lengths) > 1


def twin(place, false_belief, turn, **changes):
    question = {"question": "Where?", "answer": place, "choices": ["lake", "mill"], "false_belief": false_belief}
    return {"conversation": "7", "dialogue": [turn], "questions": [question]} | changes


@pytest.mark.parametrize(
    ("second", "message"),
    [(twin("mill", True, "Bo: B."), "the same false_belief"), (twin("mill", False, "Bo: A."), "the same dialogue")],
)
def test_twins_that_contradict_each_other_are_refused_by_their_rows(write_rows, second, message):
    with pytest.raises(InputError, match=rf" 1 and .* 2 answer 'Where\?' differently, but have {message}"):
        read_jsonl(Files(), write_rows([twin("lake", True, "Bo: A."), second]))


@pytest.mark.parametrize(
    ("others", "alone"),
    [
        ([twin("mill", False, "Bo: B.")], 0),
        ([twin("mill", False, "Bo: B.", conversation="8")], 2),
        ([twin("mill", None, "Bo: B.")], 1),
        ([twin("lake", False, "Bo: B.")], 2),
        ([twin("mill", False, "Bo: B."), twin("mill", False, "Bo: C.")], 3),
    ],
)
def test_marked_questions_without_a_twin_are_counted_aloud(write_rows, caplog, others, alone):
    read_jsonl(Files(), write_rows([twin("lake", True, "Bo: A."), *others]))
    assert re.findall(r"no twin: (\d)", caplog.text) == ([str(alone)] if alone else [])


def test_twins_under_ids_of_their_own_are_one_conversation(write_rows):
    turns = ["Ana: Lake.", "Bo: (leaves)", "Ana: Mill."]
    rows = [
        twin("lake", True, "", dialogue=turns, conversation="a"),
        twin("lake", True, "Bo: Other.", conversation="b"),
        twin("mill", False, "", dialogue=turns[::-1], conversation="c"),
        twin("mill", None, "Bo: Later.", conversation="c"),
    ]
    assert [scene.conversation for scene in read_jsonl(Files(), write_rows(rows))] == ["a", "b", "a", "a"]


def test_twins_with_the_same_turns_are_one_conversation_without_being_named(write_rows):
    rows = [
        twin(place, place == "lake", "", dialogue=turns, conversation="")
        for place, turns in (("lake", ["A.", "B."]), ("mill", ["B.", "A."]), ("mill", ["C.", "A."]))
    ]
    assert [scene.conversation for scene in read_jsonl(Files(), write_rows(rows))] == ["row 1", "row 1", "row 3"]
