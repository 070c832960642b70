"""Rows in the layouts of public data sets. The rows themselves are model-written."""

import json
import math

import pyarrow
import pyarrow.parquet
import pytest

from datamodules import InputError
from datamodules.records import Files
from datamodules.text import Conversation
from datamodules.text.encoding import Encoder
from datamodules.text.formats import read_cells
from datamodules.text.pairs import read_contrast, read_preference
from datamodules.text.purposes import LONE_TURN, read_prompt, read_to_learn
from datamodules.text.reading import read_examples


def message(role, content, **more):
    return {"role": role, "content": content, **more}


def sharegpt(*turns):
    return [{"from": role, "value": text} for role, text in turns]


BAD_REPLY = "with a reply marked as bad (pass `columns={'label': None}` if that is no verdict)"
S, Q, A, B = message("system", "S"), message("user", "Q"), message("assistant", "A"), message("assistant", "B")
QC = message("user", "Q\n\nC")
EARLIER = [message("user", "Q0"), message("assistant", "A0")]
FUNCTION = {"name": "weather", "parameters": {"type": "object"}}
CALL = {"name": "weather", "arguments": {"city": "Oslo"}}
THINKS = message("assistant", [{"type": "reasoning", "text": "R"}, {"type": "text", "text": "A"}])
CALLED = message("assistant", "", tool_calls=[{"type": "function", "function": CALL}])


@pytest.fixture
def read(write_rows):
    """Reads rows as a file. Gives the examples, the unused columns and the rows left out."""

    def read(rows, reader=read_to_learn, **columns):
        files, path = Files(), str(write_rows(rows))
        return read_examples(files, path, read=reader, columns=columns), files.unused[path], files.skipped[path]

    return read


def held(example):
    return example.messages if isinstance(example, Conversation) else (example.prompt, example.completion)


READ = {
    "question and answer (GSM8K)": ({"question": "Q", "answer": "A"}, [Q, A], []),
    "OpenOrca": ({"id": "t0.1", "system_prompt": "S", "question": "Q", "response": "A"}, [S, Q, A], ["id"]),
    "Dolly": ({"instruction": "Q", "context": "C", "response": "A", "category": "qa"}, [QC, A], ["category"]),
    "MetaMathQA": ({"type": "t", "query": "Q", "response": "A"}, [Q, A], ["type"]),
    "MATH": ({"problem": "Q", "level": "Level 1", "solution": "A"}, [Q, A], ["level"]),
    "FLAN": ({"inputs": "Q", "targets": "A", "task": "t"}, [Q, A], ["task"]),
    "extractive questions": ({"context": "C", "question": "Q", "answer": "A"}, [QC, A], []),
    "HelpSteer": ({"prompt": "Q", "response": "A", "helpfulness": 0}, ("Q", "A"), ["helpfulness"]),
    "no_robots": ({"prompt": "Q", "prompt_id": "f3", "messages": [Q, A]}, [Q, A], ["prompt", "prompt_id"]),
    "UltraFeedback, binarized": (
        {"prompt": "Q", "chosen": [Q, A], "rejected": [Q, B], "messages": [Q, A], "score_chosen": 8.0},
        [Q, A],
        ["prompt", "chosen", "rejected", "score_chosen"],
    ),
    "Capybara": (
        {"source": "s", "conversation": [{"input": "Q0", "output": "A0"}, {"input": "Q", "output": "A"}]},
        [*EARLIER, Q, A],
        ["source"],
    ),
    "WildChat": (
        {"conversation": [Q | {"country": "Peru"}, A | {"country": None}], "turn": 1},
        [Q, A],
        ["turn", "country (in messages)"],
    ),
    "OpenR1": (
        {"problem": "Q", "solution": "B", "answer": "7", "messages": [Q, A]},
        [Q, A],
        ["problem", "solution", "answer"],
    ),
    "Alpaca with its rendering": ({"instruction": "Q", "output": "A", "text": "### Q ### A"}, [Q, A], ["text"]),
    "ChatGLM": ({"prompt": "Q", "response": "A", "history": [["Q0", "A0"]]}, [*EARLIER, Q, A], []),
    "Alpaca with system_prompt": ({"system_prompt": "S", "instruction": "Q", "output": "A"}, [S, Q, A], []),
    "Alpaca with input and context": (
        {"instruction": "Q", "input": "I", "context": "C", "output": "A"},
        [message("user", "Q\n\nI\n\nC"), A],
        [],
    ),
    "prompt with system": ({"system": "S", "prompt": "Q", "completion": "A"}, [S, Q, A], []),
    "prompt with input": ({"prompt": "Q", "input": "C", "completion": "A"}, [QC, A], []),
    "prompt with context": ({"prompt": "Q", "context": "C", "completion": "A"}, [QC, A], []),
    "prompt that holds its input": ({"prompt": "Q: C\n", "input": "C", "completion": "A"}, ("Q: C\n", "A"), ["input"]),
    "prompt that holds its context, with system": (
        {"system": "S", "prompt": "a b c?", "context": "a b c", "completion": "A"},
        [S, message("user", "a b c?"), A],
        ["context"],
    ),
    "messages with completion": ({"messages": [*EARLIER, Q], "completion": "A"}, [*EARLIER, Q, A], []),
    "messages with a pair": ({"messages": [Q], "chosen": "A", "rejected": "B"}, [Q, A], ["rejected"]),
    "text that holds its parts": ({"text": "Q A", "question": "Q", "answer": "A"}, ("", "Q A"), ["question", "answer"]),
    "reasoning": ({"messages": [Q, A | {"reasoning": "R"}]}, [Q, A | {"reasoning_content": "R"}], []),
    "a refusal": ({"messages": [Q, message("assistant", None, refusal="A")]}, [Q, A], []),
    "a thought among the parts": ({"messages": [Q, THINKS]}, [Q, A | {"reasoning_content": "R"}], []),
    "BoolQ": ({"question": "Q", "passage": "C", "answer": False}, [QC, message("assistant", "false")], []),
    "a blank response": ({"question": "Q", "answer": "A", "response": ""}, [Q, A], []),
    "a pair with a blank output": ({"input": "Q", "chosen": "A", "rejected": "B", "output": ""}, [Q, A], ["rejected"]),
    "blank content": ({"messages": [Q, message("assistant", "", refusal="A")]}, [Q, A], []),
    "blank reasoning": (
        {"messages": [Q, A | {"reasoning_content": "", "reasoning": "R"}]},
        [Q, A | {"reasoning_content": "R"}],
        [],
    ),
    "listed options": ({"prompt": "x or y?", "options": ["x", "y"], "answer": "x"}, ("x or y?", "x"), ["options"]),
    "NaN in an unused column": ({"question": "Q", "answer": "A", "score": math.nan}, [Q, A], ["score"]),
}


@pytest.mark.parametrize(("row", "expected", "unused"), READ.values(), ids=READ)
def test_each_column_is_read_or_named(read, row, expected, unused):
    [example], named, _ = read([row])
    assert (held(example), named) == (expected, unused)


SQUAD = {"id": "5a", "context": "C", "question": "Q", "answers": {"text": ["A"], "answer_start": [0]}}
SHP = {"history": "Q", "human_ref_A": "A", "human_ref_B": "B", "labels": 1}
REFUSED = {
    "a summary": ({"text": "T", "summary": "A"}, "summary would be lost beside text"),
    "MMLU": ({"question": "Q", "choices": ["x", "y"], "answer": 1}, "choices would be lost beside question"),
    "a document": ({"instruction": "Q", "text": "C A", "summary": "A"}, "text would be lost beside instruction"),
    "Alpaca with choices": ({"instruction": "Q", "choices": ["x", "y"], "output": "A"}, "choices would be lost"),
    "a prompt with options": ({"prompt": "Q", "options": ["x", "y"], "answer": "A"}, "options would be lost"),
    "an image": ({"messages": [message("user", [{"type": "image", "text": "", "image": "x.png"}]), A]}, "'image'"),
    "two replies": ({"problem": "Q", "solution": "A", "answer": "7"}, "either answer or solution could be the reply"),
    "SHP": (SHP, "The row has history, human_ref_a, human_ref_b, labels"),
    "glaive": ({"system": "SYSTEM: S", "chat": "USER: Q ASSISTANT: A"}, "The row has system, chat"),
    "a second reply": ({"messages": [Q, A], "completion": "B"}, "completion would be lost beside the reply"),
    "a second system message": ({"system": "T", "messages": [S, Q, A]}, "system would be lost"),
    "messages with a context": ({"context": "C", "messages": [Q, A]}, "context would be lost beside messages"),
    "a context that is no text": ({"question": "Q", "context": {"a": "C"}, "answer": "A"}, "context: .*valid string"),
    "NaN as a reply": ({"prompt": "Q", "completion": math.nan}, "completion holds NaN"),
    "NaN as an input": ({"instruction": "Q", "input": math.nan, "output": "A"}, "input holds NaN"),
    "NaN in a message": ({"messages": [Q, message("assistant", math.nan)]}, r"messages\[1\]: content holds NaN"),
    "Infinity in a history": ({"instruction": "Q", "history": [["Q", math.inf]]}, "history holds Infinity"),
    "one key twice": ({"text": "a", "Text": "b"}, "two keys are named 'text'"),
    "a call that is no JSON": ({"conversations": sharegpt(("function_call", "weather()"))}, "expected a function call"),
}


@pytest.mark.parametrize(("row", "cause"), REFUSED.values(), ids=REFUSED)
def test_a_row_that_would_lose_text_is_refused_by_name(read, row, cause):
    with pytest.raises(InputError, match=f"line 1: .*{cause}"):
        read([row])


def test_plain_prompts_of_one_file_all_get_the_template_if_one_needs_it(read):
    plain = {"system": "", "prompt": "Q", "completion": "A"}
    assert list(map(held, read([plain, plain | {"system": "S"}])[0])) == [[Q, A], [S, Q, A]]
    assert list(map(held, read([plain, plain])[0])) == [("Q", "A")] * 2


def test_a_completion_beside_messages_is_the_only_turn_trained(read, chat):
    examples, _, _ = read([{"messages": [*EARLIER, Q], "completion": "A"}])
    encoder = Encoder(chat)
    [shown] = map(encoder.show, encoder.encode(examples))
    assert shown[shown.index("⟦") :] == "⟦A<|im_end|>\n⟧"


def test_function_calls_of_sharegpt_and_of_openais_older_form_become_tool_calls(read):
    turns = sharegpt(("human", "Q"), ("function_call", json.dumps(CALL)), ("observation", "3 C"), ("gpt", "A"))
    older = [Q, message("assistant", None, function_call=CALL), message("function", "3 C"), A]
    wrapped = [{"type": "function", "function": FUNCTION}]
    rows = [{"conversations": turns, "tools": json.dumps(wrapped)}, {"messages": older, "functions": [FUNCTION]}]
    examples, unused, _ = read(rows)
    expected = ([Q, CALLED, message("tool", "3 C"), A], (1, 3), wrapped)
    assert [(example.messages, example.replies, example.tools) for example in examples] == [expected] * 2
    assert unused == []


def test_a_null_argument_is_kept_but_parquets_padding_is_not(read, tmp_path):
    def row(**arguments):
        call = {"type": "function", "function": {"name": "weather", "arguments": arguments}}
        return {"messages": [Q, message("assistant", "", tool_calls=[call])]}

    [example], _, _ = read([row(city="Oslo", day=None)])
    assert example.messages == row(city="Oslo", day=None)["messages"]
    rows = [row(city="Oslo"), row(day="Monday")]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    examples = read_examples(Files(), str(tmp_path / "a.parquet"))
    assert [example.messages for example in examples] == [row["messages"] for row in rows]


PAIRS = {
    "Orca DPO": ({"system": "S", "question": "Q", "chosen": "A", "rejected": "B"}, [S, Q]),
    "input": ({"input": "Q", "chosen": "A", "rejected": "B"}, [Q]),
    "messages": ({"messages": [*EARLIER, Q], "chosen": "A", "rejected": "B"}, [*EARLIER, Q]),
    "messages that end in the chosen reply": ({"messages": [Q, A], "chosen": "A", "rejected": "B"}, [Q]),
    "prompt with system": ({"system": "S", "prompt": "Q", "chosen": "A", "rejected": "B"}, [S, Q]),
    "a question, and replies as messages": ({"question": "Q", "chosen": [A], "rejected": B}, [Q]),
    "a context of messages": ({"context": [*EARLIER, Q], "chosen": "A", "rejected": "B"}, [*EARLIER, Q]),
    "a prompt before whole exchanges": ({"prompt": [S], "chosen": [Q, A], "rejected": [Q, B]}, [S, Q]),
}


@pytest.mark.parametrize(("row", "prompt"), PAIRS.values(), ids=PAIRS)
def test_a_pairs_prompt_is_read_for_rewards_and_for_ppo(read, row, prompt):
    [pair], unused, _ = read([row], read_preference)
    assert (pair.chosen.messages, pair.rejected.messages, unused) == ([*prompt, A], [*prompt, B], [])
    [example], _, _ = read([row], read_prompt)
    assert example.asked == prompt


@pytest.mark.parametrize("reader", [read_preference, read_prompt, read_to_learn])
@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"topic": "Q", "chosen": "Yes.", "rejected": "No."}, "the pair has no prompt.*The row has topic"),
        ({"system": "S", "chosen": "It is A", "rejected": "It is B"}, "system would be lost"),
        (
            {"post": "Post 1", "chosen": "The cat", "rejected": "The dog"},
            "post may be the prompt.*{'question': 'post'}",
        ),
        ({"body": "Who sat on the old mat?", "chosen": "The cat", "rejected": "The dog"}, "body may be the prompt"),
        ({"topic": "Q", "chosen": [A], "rejected": [B]}, "expected a prompt"),
    ],
)
def test_a_pair_without_a_prompt_is_refused(read, reader, row, cause):
    with pytest.raises(InputError, match=cause):
        read([row], reader)


def test_a_question_that_all_sides_repeat_is_not_read_twice_but_one_echo_is_a_reply(read):
    echo = {"question": "Why?", "chosen": "Why? A", "rejected": "Why? B"}
    assert held(read([echo], read_preference)[0][0].chosen) == ("Why? ", "A")
    pairs, _, _ = read([echo, {"question": "Q", "chosen": "A", "rejected": "B"}], read_preference)
    assert pairs[0].chosen.texts == ["Why?", "Why? A"]


def test_an_implicit_prompt_is_read_beside_an_id(read):
    row = {"source": "web 1", "chosen": "The sky is blue.", "rejected": "The sky is green."}
    assert held(read([row], read_preference)[0][0].chosen) == ("The sky is ", "blue.")


@pytest.mark.parametrize("mark", [{"train": False}, {"training": False}, {"weight": 0}, {"weight": 1, "train": False}])
def test_a_turn_marked_as_bad_is_only_context(read, chat, mark):
    examples, unused, _ = read([{"messages": [Q, B | mark, Q, A]}])
    encoder = Encoder(chat)
    [shown] = map(encoder.show, encoder.encode(examples))
    assert (shown[shown.index("⟦") :], unused) == ("⟦A<|im_end|>\n⟧", [])


def test_a_row_with_a_false_kto_tag_is_left_out(read):
    examples, _, skipped = read([{"messages": [Q, A], "kto_tag": True}, {"messages": [Q, B], "kto_tag": False}])
    assert (list(map(held, examples)), skipped) == ([[Q, A]], {BAD_REPLY: 1})


@pytest.mark.parametrize("number", ["1.10", "1e3"])
def test_a_number_is_text_as_written_and_elsewhere_a_number(tmp_path, number):
    path, files = tmp_path / "a.jsonl", Files()
    called = json.dumps({"messages": [Q, CALLED]}).replace('"Oslo"', number)
    path.write_text(f'{called}\n{{"prompt": "Q", "completion": {number}, "group": {number}}}')
    call, plain = read_examples(files, str(path), read=read_to_learn)
    assert (plain.completion, plain.group) == (number, f"{float(number):g}")
    assert "line 2 had the number in its completion spelled otherwise" in files.misread_by_version_1[str(path)]
    cells = read_examples(Files(), str(path), read=lambda place, row, _: read_cells(place, row))[1]
    for value in (call.messages[1]["tool_calls"][0]["function"]["arguments"]["city"], cells["completion"]):
        assert (type(value), value) == (float, float(number))


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.jsonl", '{"prompt": "Q", "completion": "A", "completion": "B"}', "two keys are named 'completion'"),
        ("a.csv", "prompt,completion,note\nQ,A,#REF!\nQ,#NAME?,", "line 3: completion is .*a spreadsheet's error"),
    ],
)
def test_a_cell_whose_text_is_gone_is_refused(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=cause):
        read_examples(Files(), str(tmp_path / name))


def test_texts_for_a_steering_vector_need_no_prompt():
    pair = read_contrast("row 1", {"positive": "Love", "negative": "Hate"}, chat=True)
    assert (held(pair.chosen), held(pair.rejected)) == (("", "Love"), ("", "Hate"))


@pytest.mark.parametrize("replies", [(" Yes.", " No."), (" Sure:\n1. Go left.", " Sure:\n1. Go right.")])
@pytest.mark.parametrize("start", ["", "\n\nHuman: Hi.\n\nAssistant: Hello."])
def test_hh_transcripts_are_split_at_the_assistants_last_turn(read, start, replies):
    prompt = f"{start}\n\nHuman: Which way?\n\nAssistant:"
    row = {"chosen": prompt + replies[0], "rejected": prompt + replies[1]}
    [pair], _, _ = read([row], read_preference)
    assert (pair.chosen.prompt, pair.rejected.prompt, pair.replies) == (prompt, prompt, replies)
    assert read([row], read_prompt)[0][0].prompt == prompt


def test_hh_pairs_keep_the_groups_of_version_1_of_the_split(read):
    [pair], _, _ = read([{side: f"Human: Q\n\nAssistant: {side}" for side in ("chosen", "rejected")}], read_preference)
    assert pair.openings == ["Human: Q\n\n"]


def test_a_prompt_to_answer_may_have_any_notes_on_its_answer(read):
    rows = [{"prompt": [Q], "answer": [1, 2]}, {"problem": "Q", "solution": "A", "answer": "7"}]
    examples, unused, _ = read(rows, read_prompt)
    assert (list(map(held, examples)), unused) == ([[Q], [Q]], ["answer", "solution"])


@pytest.mark.parametrize(("good", "bad"), [(True, False), ("TRUE", " False")])
def test_a_reply_marked_as_bad_is_not_trained_on_but_its_prompt_can_be_answered(read, good, bad):
    rows = [{"prompt": "Q", "completion": "A", "label": good}, {"prompt": [Q], "completion": [B], "label": bad}]
    examples, unused, skipped = read(rows)
    assert (list(map(held, examples)), unused, skipped) == ([("Q", "A")], [], {BAD_REPLY: 1})
    assert len(read(rows, read_prompt)[0]) == len(read(rows, label=None)[0]) == 2


def test_a_label_of_zero_is_a_verdict_only_if_the_user_says_so(read):
    rows = [{"prompt": "Q", "completion": reply, "label": label} for label, reply in enumerate("BAC")]
    assert len(read(rows)[0]) == 3
    with pytest.raises(InputError, match="line 1: label is 0, which may mark a bad reply or name a class"):
        read(rows[:2])
    assert list(map(held, read(rows[:2], desirable="label")[0])) == [("Q", "A")]
    assert len(read([{"text": "Dull.", "label": 0}, {"text": "Fine.", "label": False}])[0]) == 2


@pytest.mark.parametrize("reader", [read_to_learn, read_prompt])
def test_the_flat_turns_of_oasst_are_left_out_and_counted(read, reader):
    turns = [
        {"message_id": "1", "parent_id": None, "role": "prompter", "text": "Q"},
        {"message_id": "2", "parent_id": "1", "role": "assistant", "text": "A"},
    ]
    examples, _, skipped = read([*turns, {"text": "T", "role": "engineer"}], reader)
    assert (list(map(held, examples)), skipped) == ([("", "T")], {LONE_TURN.reason: 2})
    with pytest.raises(InputError, match="has no row to use: 2 with one turn of a thread"):
        read(turns, reader)


MAPPED = {
    "plain text": ({"question": "Q", "answer": "A"}, {"prompt": "question", "completion": "answer"}, ("Q", "A"), []),
    "a summary": ({"Text": "Q", "summary": "A"}, {"instruction": "Text", "output": "summary"}, [Q, A], []),
    "a column left out": ({"text": "T", "summary": "A"}, {"summary": None}, ("", "T"), ["summary"]),
    "a document": ({"instruction": "Q", "text": "C", "summary": "A"}, {"passage": "text"}, [QC, A], []),
    "SQuAD": (SQUAD, {"answer": "answers.text.0"}, [QC, A], ["id"]),
    "one of two replies": (
        {"problem": "Q", "solution": "A", "answer": "7"},
        {"output": "solution"},
        [Q, A],
        ["answer"],
    ),
    "over another layout": (
        {"messages": EARLIER, "en": "Q", "fr": "A"},
        {"question": "en", "answer": "fr"},
        [Q, A],
        ["messages"],
    ),
    "swapped": ({"question": "A", "answer": "Q"}, {"question": "answer", "answer": "question"}, [Q, A], []),
    "a file that needs none": ({"prompt": "Q", "completion": "A"}, {"prompt": "question"}, ("Q", "A"), []),
}


@pytest.mark.parametrize(("row", "columns", "expected", "unused"), MAPPED.values(), ids=MAPPED)
def test_columns_map_any_other_layout(read, row, columns, expected, unused):
    [example], named, _ = read([row], **columns)
    assert (held(example), named) == (expected, unused)


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"prompt": "qestion"}, "names 'qestion', but .* has only question, answer, note"),
        ({"sytem": "note"}, "'note' of .* as 'sytem', which is not read"),
    ],
)
def test_a_misspelled_mapping_is_refused(read, columns, cause):
    with pytest.raises(InputError, match=cause):
        read([{"question": "Q", "answer": "A", "note": "S"}], **columns)


XLAM = {"id": 0, "query": "Q", "answers": json.dumps([CALL]), "tools": json.dumps([FUNCTION])}


@pytest.mark.parametrize("row", [SQUAD, XLAM], ids=["SQuAD", "xLAM"])
def test_a_reply_under_an_unknown_name_is_named_and_nothing_is_trained(read, chat, row):
    examples, unused, _ = read([row])
    assert unused == ["id", "answers"]
    with pytest.raises(InputError, match="no reply"):
        list(Encoder(chat).encode(examples))


def test_one_line_names_all_that_was_not_read_however_often_the_file_is(write_rows, caplog):
    row = {"prompt": "Q", "completion": "A", "label": True, "blank": ""}
    files, path = Files(), write_rows([row | {"id": 0}, row | {"source": "web"}, row | {"label": False}])
    for _ in range(2):
        read_examples(files, str(path), read=read_to_learn)
    assert caplog.messages == [f"{path}: Columns not used: id, source. Rows left out: 1 {BAD_REPLY}."]


@pytest.mark.parametrize(
    ("row", "reader", "cause"),
    [
        ({"system": "S", "prompt": "Q", "completion": "A"}, read_to_learn, "lost its system"),
        ({"messages": [*EARLIER, Q], "completion": "A"}, read_to_learn, "lost its completion"),
        ({"question": "Q", "chosen": "A", "rejected": "B"}, read_preference, "lost its question"),
        (
            {"chosen": "Q\nAssistant: A", "rejected": "Q\nAssistant: B"},
            read_prompt,
            "had its prompt cut in the wrong place",
        ),
        ({"messages": [Q, A | {"function_call": CALL}]}, read_to_learn, "lost the function_call of a message"),
        ({"messages": [Q, THINKS]}, read_to_learn, "lost the reasoning of a message"),
        ({"messages": [Q, message("assistant", "", refusal="A")]}, read_to_learn, "lost the refusal of a message"),
        ({"messages": [Q, B | {"train": False}, Q, A]}, read_to_learn, "lost the train flag of a message"),
        ({"prompt": "Q", "completion": "", "answer": "A"}, read_to_learn, "lost its answer"),
        ({"messages": [Q | {"train": False}, B | {"weight": 0}, Q, A], "kto_tag": True}, read_to_learn, None),
        ({"prompt": "Q", "completion": 1.5, "response": ""}, read_to_learn, None),
        ({"messages": [*EARLIER, Q], "completion": "A"}, read_prompt, None),
        ({"system": "S", "instruction": "Q", "context": "C", "output": "A", "group": 1}, read_to_learn, None),
        ({"system": "S", "prompt": "Q", "chosen": [A], "rejected": [B]}, read_preference, None),
    ],
)
def test_a_row_that_version_1_misread_is_found(write_rows, row, reader, cause):
    files, path = Files(), str(write_rows([row]))
    read_examples(files, path, read=reader)
    assert files.misread_by_version_1 == ({path: f"{path}, line 1 {cause}"} if cause else {})
