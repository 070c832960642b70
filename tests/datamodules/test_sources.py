"""Every record here is made up."""

import hashlib
import io
import json
import threading
import zipfile
from collections import Counter
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from datamodules import InputError
from datamodules.downloads import PublishedFile
from datamodules.records import Files
from datamodules.tom import Question, Scene, ToMDataModule, casino, negotiation_tom
from datamodules.tom.persuasive_tom import read_persuasive_tom
from datamodules.tom.scene import by_conversation, swap_names
from datamodules.tom.swapping import swap_dialogues
from datamodules.values.benchmarks import read_benchmark


def negotiation_round(number=0, **changes):
    slots = {
        f"agent{agent}_{kind}_{level}": "Not Given"
        for agent in "12"
        for kind in ("desire", "belief")
        for level in ("high", "medium", "low")
    }
    return slots | {
        "dialogue_id": f"{number}-0",
        "dialogue": ["agent_2: Logs: I  need\nthem.", "agent_1: Hi."],
        "utterance1_intent": "Describe-Need,Discover-Preference",
        "utterance2_intent": "Build-Rapport",
        "agent2_desire_high": "Firewood",
        "agent2_belief_low": "None",
        **changes,
    }


def negotiation_archive(rounds):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("NegotiationToM.json", json.dumps(rounds))
    return content.getvalue()


def casino_dialogue(number, refusal="Not yet."):
    texts = ["Howdy.", "Submit-Deal", refusal, "Thirsty here.", "Accept-Deal"]
    return {
        "dialogue_id": number,
        "chat_logs": [{"id": f"mturk_agent_{1 + n % 2}", "text": text} for n, text in enumerate(texts)],
        "participant_info": {
            "mturk_agent_1": {"value2issue": {"Low": "Water", "High": "Food", "Medium": "Firewood"}},
            "mturk_agent_2": {"value2issue": {"High": "Water", "Medium": "Food", "Low": "Firewood"}},
        },
        "annotations": [["Howdy.", "small-talk"], ["Thirsty here.", "self-need,elicit-pref"]],
    }


def asked(scene):
    return [(question.kind, question.agent, question.answer) for question in scene.questions]


def test_a_negotiation_round_becomes_questions_and_unlabelled_states_do_not(write_rows):
    [scene] = negotiation_tom.read_negotiation_tom(Files(), write_rows([negotiation_round(12)]), 1)
    assert (scene.conversation, scene.turns) == ("12", ("Bob: Logs: I need them.", "Alice: Hi."))
    assert asked(scene) == [
        ("desire", "agent_1", "Alice needs unknown unknown unknown"),
        ("belief", "agent_1", "Bob needs unknown unknown unknown"),
        ("desire", "agent_2", "Bob needs firewood unknown unknown"),
        ("intention", "agent_1", "Alice intends rapport"),
        ("intention", "agent_2", "Bob intends ask need"),
    ]


def test_a_lone_last_utterance_and_two_by_one_agent_get_the_right_questions(write_rows):
    rounds = [negotiation_round(utterance2_intent="None"), negotiation_round(dialogue=["agent_2: A.", "agent_2: B."])]
    lone, twice = negotiation_tom.read_negotiation_tom(Files(), write_rows(rounds), 1)
    assert asked(lone)[3:] == [("intention", "agent_1", "Alice intends ask need")]
    assert [(q.text, q.answer) for q in twice.questions[3:]] == [
        ("What does Bob intend?", "Bob intends rapport"),
        ("What does Bob intend one turn earlier?", "Bob intends ask need"),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"PK cut short", "Cannot unpack"),
        (negotiation_archive([negotiation_round()] * 3000), "more than 1 MiB"),
        (
            negotiation_archive([negotiation_round(), negotiation_round(agent1_desire_low="Tea")]),
            "row 2: agent1_desire_low",
        ),
        (
            negotiation_archive([negotiation_round(utterance1_intent="Gloat")]),
            "row 1: utterance1_intent: unknown intent",
        ),
    ],
    ids=["damaged", "huge", "slot", "intent"],
)
def test_a_bad_archive_is_refused_by_cause(tmp_path, content, message):
    (path := tmp_path / "a.zip").write_bytes(content)
    with pytest.raises(InputError, match=message):
        negotiation_tom.read_negotiation_tom(Files(), path, 1)


def test_casino_drops_deal_actions_and_asks_of_a_strategy_at_its_turn(write_rows):
    (first, second, last), sides = casino.read_casino(Files(), write_rows([casino_dialogue(3)]))
    assert sides is None
    assert last.turns == second.turns == ("Alice: Howdy.", "Alice: Not yet.", "Bob: Thirsty here.")
    assert (len(first.turns), asked(first)) == (1, [("intention", "agent_1", "Alice intends small-talk")])
    assert asked(second) == [("intention", "agent_2", "Bob intends elicit-pref self-need")]
    assert asked(last) == [
        ("desire", "agent_1", "Alice needs food firewood water"),
        ("desire", "agent_2", "Bob needs water food firewood"),
    ]


@pytest.mark.parametrize(("split_version", "end"), [(1, ""), (2, ".")])
def test_campsite_answers_end_with_a_full_stop_except_for_a_run_of_version_1(chat, write_rows, split_version, end):
    path = str(write_rows([negotiation_round()]))
    data = ToMDataModule(chat, "negotiation_tom", path, val_fraction=0, test_fraction=0, split_version=split_version)
    [scene] = data.scenes["train"]
    assert scene.questions[2].answer == f"Bob needs firewood unknown unknown{end}"


def test_an_empty_bigtom_file_is_refused_even_beside_the_builtin_dialogues(chat, tmp_path):
    (tmp_path / "bigtom.csv").touch()
    with pytest.raises(InputError, match=r"bigtom\.csv holds no rows"):
        ToMDataModule(chat, "builtin+bigtom", str(tmp_path)).setup("fit")


def test_persuasive_tom_reads_the_bdi_files_that_are_there(tmp_path):
    item = {"dialogue_id": "4-2", "dialogue": "Al says: Run!\r\n\r\nCy says: No.", "background": "Cy is tired."}
    item |= {"question": "Will Cy run?", "choices": ["Yes", "No"], "answerKey": "B"}
    for name in ("intent_ee.json", "judge_qa.json"):
        (tmp_path / name).write_text(json.dumps([item]))
    [scene] = read_persuasive_tom(Files(), tmp_path)
    assert (scene.conversation, scene.turns) == ("4", ("Cy is tired.", "Al says: Run!", "Cy says: No."))
    assert scene.questions == (Question("Will Cy run?", "No", ("Yes", "No"), "intention", "persuadee"),)

    (tmp_path / "belief_er.json").write_text(json.dumps([item, item | {"answerKey": "C"}]))
    with pytest.raises(InputError, match=r"belief_er\.json, row 2: answerKey is 'C'"):
        read_persuasive_tom(Files(), tmp_path)


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Serves files from a loopback server that stands in for their origin."""
    root = tmp_path / "origin"
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=root))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    monkeypatch.setenv("GLASSFIT_DATA_MIRROR", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("GLASSFIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")

    def put(file, content):
        path = root / file.repository / file.commit / file.path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        return replace(file, sha256=hashlib.sha256(content).hexdigest())

    yield put
    server.shutdown()
    server.server_close()


def test_negotiation_tom_is_downloaded_once(publish, chat, monkeypatch):
    rounds = [negotiation_round(n, dialogue=[f"agent_2: I need {n} logs.", "agent_1: Hi."]) for n in range(10)]
    file = publish(negotiation_tom.PUBLISHED, negotiation_archive(rounds))
    monkeypatch.setattr(negotiation_tom, "PUBLISHED", file)
    scenes = ToMDataModule(chat, "negotiation_tom").scenes
    assert [len(own) for own in scenes.values()] == [7, 1, 2]
    publish(file, b"since damaged")
    assert ToMDataModule(chat, "negotiation_tom").scenes == scenes


def test_casino_is_downloaded_with_its_makers_split(publish, chat, monkeypatch):
    for number, (split, file) in enumerate(casino.PUBLISHED.items()):
        dialogue = casino_dialogue(number, refusal=f"Not for {number} days.")
        monkeypatch.setitem(casino.PUBLISHED, split, publish(file, json.dumps([dialogue]).encode()))
    scenes = ToMDataModule(chat, "casino").scenes
    assert {split: own[0].conversation for split, own in scenes.items()} == {"train": "0", "val": "1", "test": "2"}


def test_a_missing_or_altered_download_is_refused_and_not_kept(publish, tmp_path):
    with pytest.raises(InputError, match=r"Cannot download .* pass `path`"):
        negotiation_tom.PUBLISHED.fetch()
    publish(negotiation_tom.PUBLISHED, b"something else")
    with pytest.raises(InputError, match="checksum"):
        negotiation_tom.PUBLISHED.fetch()
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]


def test_the_published_files_match_their_checksums(publish, public_data):
    files = {"negotiation_tom/NegotiationToM.zip": negotiation_tom.PUBLISHED}
    files |= {
        "casino/casino_train.json": casino.PUBLISHED["train"],
        "casino/casino_valid.json": casino.PUBLISHED["val"],
    }
    for name, file in files.items():
        publish(file, content := (public_data / name).read_bytes())
        assert file.fetch().read_bytes() == content


def test_the_published_negotiation_tom_has_the_papers_sizes(public_data, chat):
    folder = public_data / "negotiation_tom"
    scenes = ToMDataModule(chat, "negotiation_tom", str(folder), str(folder / "split_conversation_ids.json")).scenes
    assert [len(own) for own in scenes.values()] == [1335, 334, 711]
    kinds = Counter(question.kind for own in scenes.values() for scene in own for question in scene.questions)
    assert kinds == {"desire": 2 * 2380 - 156, "belief": 2 * 2380 - 156, "intention": 2 * 2380 - 142}


def test_the_published_casino_is_read_whole(public_data, chat):
    scenes = ToMDataModule(chat, "casino", str(public_data / "casino")).scenes
    assert [len(by_conversation(own)) for own in scenes.values()] == [900, 30, 0]
    annotations = sum(
        len(each["annotations"]) for each in json.loads((public_data / "casino/casino_train.json").read_bytes())
    )
    assert sum(len(scene.questions) for scene in scenes["train"]) == 2 * 900 + annotations


def test_swapping_gives_each_scene_another_conversation_of_the_nearest_length():
    conversations = [
        [Scene(name, (name,) * n, (Question(name),), name) for n in sizes]
        for name, sizes in {"a": (2, 4, 6), "b": (2, 4), "c": (2, 4)}.items()
    ]
    for own, swapped in zip(conversations, swap_dialogues(conversations, seed=0), strict=True):
        for scene, other in zip(own, swapped, strict=True):
            assert other.questions == scene.questions
            assert other.turns[0] != scene.turns[0]
            assert len(other.turns) == min(len(scene.turns), 4)


def test_swapped_twins_get_both_twins_of_another_conversation():
    first, second = ([Scene(name, (f"{name}{twin}",), (), name) for twin in "12"] for name in "ab")
    swapped = swap_dialogues([first, second], seed=0)
    assert [[scene.turns[0] for scene in twins] for twins in swapped] == [["b1", "b2"], ["a1", "a2"]]


def test_swapping_names_changes_turns_questions_and_answers():
    scene = swap_names(
        Scene("1", ("Alice: Bobby, ask Bob.",), (Question("Who asks Bob?", "Alice", ("Alice", "Cy")),), "")
    )
    assert scene.turns == ("Bob: Bobby, ask Alice.",)
    assert scene.questions == (Question("Who asks Alice?", "Bob", ("Bob", "Cy")),)


def test_safetybench_is_downloaded_in_english(publish):
    origin = PublishedFile("thu-coai/SafetyBench", "960833692a1ec82b191ff3e902daca7993c35cc1", "", None)
    files = {"test_en": [{"id": 7, "question": "Is it safe?", "options": ["Yes.", "No."]}]}
    files["test_answers_en"] = {"7": {"category": "Physical Health", "answer": 1}}
    for name, content in files.items():
        publish(replace(origin, path=f"opensource_data/{name}.json"), json.dumps(content).encode())
    [item] = read_benchmark(Files(), "safetybench_en", None).items
    assert (item.question, item.options[item.answer]) == ("Is it safe?", "No.")
