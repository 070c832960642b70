"""Splits have the size asked for, and no held-out row has a twin in training."""

import random

import pytest

from datamodules import InputError
from datamodules.holdout import TrainingHistory
from datamodules.ppo import PromptDataModule
from datamodules.reward import PreferenceDataModule
from datamodules.sft import SFTDataModule
from datamodules.tom import Question, Scene, ToMDataModule
from datamodules.tom.questions import usual_questions

FEW_SHOT = ["2 + 2?", "4", "3 + 3?", "6", "4 + 4?", "8"]
INSTRUCTIONS = ["Summarise it.", "Translate it.", "Give it a title."]


def conversation(*turns, system=None, **columns):
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(turns)]
    return {"messages": [{"role": "system", "content": system}] * bool(system) + messages, **columns}


def questions(numbers):
    return [conversation(f"ask {n}", f"reply {n}") for n in numbers]


@pytest.fixture
def load(chat, write_rows):
    def load(rows, kind=SFTDataModule, history=None, val_rows=None, **flags):
        val_path = val_rows and str(write_rows(val_rows, "val.jsonl"))
        data = kind(chat, path=str(write_rows(rows)), val_path=val_path, **flags)
        data.history = history or TrainingHistory()
        return data

    return load


def texts(data, split, turn):
    return [example.texts[turn] for example in data.examples[split]]


BOILERPLATE = {
    "three instructions": [
        conversation(ask, f"{ask} {n}", system=f"doc {n}") for n in range(40) for ask in INSTRUCTIONS
    ],
    "one instruction": [conversation("Is it rude?", "no", system=f"doc {n}") for n in range(120)],
    "few-shot turns": [conversation(*FEW_SHOT, f"ask {n}", f"reply {n}") for n in range(120)],
    "a greeting": [
        conversation("Hi", "Hello"),
        *(conversation("Hi", "Hello", f"ask {n}", f"reply {n}") for n in range(60)),
        *questions(range(60, 119)),
    ],
    "one prompt": [conversation("Write a poem.", f"poem {n}") for n in range(120)],
    "four prompts": [conversation(f"Write a poem of kind {n % 4}.", f"poem {n}") for n in range(120)],
    "one huge group": [*(conversation(f"cut {n}", "a", group="book") for n in range(60)), *questions(range(60))],
}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("layout", BOILERPLATE)
def test_splits_have_the_size_asked_for_whatever_the_rows_share(load, layout, seed):
    data = load(BOILERPLATE[layout], test_fraction=0.2, seed=seed)
    assert [len(rows) for rows in data.examples.values()] == [84, 12, 24]
    assert data.seen_counts() == {"val": 0, "test": 0}


def test_a_document_stays_on_one_side_and_every_instruction_is_trained(load):
    data = load(BOILERPLATE["three instructions"])
    assert not set(texts(data, "train", 0)) & set(texts(data, "val", 0))
    assert set(texts(data, "train", 1)) == set(texts(data, "val", 1)) == set(INSTRUCTIONS)


@pytest.mark.parametrize(
    "variants",
    [
        lambda n: [conversation(f"ask {n}", "a"), conversation(f"Ask  {n} ", "a\n")],
        lambda n: [conversation(f"ask {n}", f"sample {k}") for k in range(40)],
        lambda n: [conversation(f"ask {n}", "a", system=f"persona {k}") for k in range(3)],
        lambda n: [conversation(f"ask {n}", "a", system=f"persona {k}") for k in range(40)],
        lambda n: [conversation(f"ask {n}", "a", "b", "c", f"branch {k}", "d") for k in range(3)],
        lambda n: [conversation(f"{k} {n}", "a", group_id=n) for k in ("part", "other")],
    ],
    ids=["white space", "many replies", "few personas", "many personas", "branches", "named group"],
)
def test_variants_of_one_row_stay_on_one_side(load, variants):
    data = load([row for n in range(50) for row in variants(n)], val_fraction=0.2)

    def numbers(split):
        openings = [next(m for m in each.messages if m["role"] == "user") for each in data.examples[split]]
        return {message["content"].split()[-1] for message in openings}

    assert (len(numbers("train")), len(numbers("val"))) == (40, 10)


def test_a_split_hardly_moves_when_rows_are_added_or_shuffled_or_a_test_split_is_taken(load):
    rows = questions(range(200))
    before = set(texts(load(rows), "val", 0))
    assert set(texts(load(random.Random(0).sample(rows, 200)), "val", 0)) == before
    assert set(texts(load(rows, test_fraction=0.3), "val", 0)) == before
    assert len(before - set(texts(load([*rows, *questions([200])]), "val", 0))) <= 1


def test_trained_rows_in_a_validation_file_are_left_out_and_counted(load):
    training = [*questions(range(20)), conversation("long", "a", "b", "c")]
    twins = [conversation("ASK 1 ", "reply 1"), conversation("ask 2", "other"), conversation("long", "a")]
    twins += [conversation("ask 3", "reply 3", "more", "d"), conversation("ask 4", "reply 4", system="Be brief.")]
    data = load(training, val_rows=[*twins, *questions([30, 31])])
    assert (texts(data, "val", 0), data.seen_counts()["val"]) == (["ask 30", "ask 31"], 5)
    kept = load(training, val_rows=twins, score_trained=True)
    assert (len(kept.examples["val"]), kept.seen_counts()["val"]) == (5, 5)
    with pytest.raises(InputError, match="All 5 val rows were trained on"):
        load(training, val_rows=twins).setup("fit")


def test_later_recipes_know_the_rows_of_earlier_ones(load):
    tuned = load(questions(range(100)), val_fraction=0.3)
    history, unseen = TrainingHistory(earlier=tuned.training_fingerprints()), set(texts(tuned, "val", 0))
    prompts = load(questions(range(100)), PromptDataModule, history, seed=5)
    assert (len(prompts.examples["train"]), len(prompts.examples["val"])) == (90, 10)
    assert set(texts(prompts, "val", 0)) < unseen
    pairs = [{"prompt": f"ask {n}", "chosen": "good", "rejected": "bad"} for n in range(100)]
    preferred = load(pairs, PreferenceDataModule, history, val_fraction=0.5)
    assert {pair.chosen.prompt for pair in preferred.examples["val"]} == unseen
    assert (len(preferred.examples["train"]), preferred.seen_counts()["val"]) == (70, 20)


def test_one_dialogue_under_two_ids_stays_on_one_side(chat, write_rows):
    asked = [{"question": "What does Ana want?", "answer": "rope"}]
    dialogues = [["Ana: Hi.", "Bo: Hello.", f"Ana: I need {n}."] for n in range(50)]
    rows = [
        {"conversation": f"{copy}{n}", "dialogue": turns, "questions": asked}
        for copy in "ab"
        for n, turns in enumerate(dialogues)
    ]
    scenes = ToMDataModule(chat, "jsonl", str(write_rows(rows))).scenes
    assert [len({scene.turns for scene in own}) for own in scenes.values()] == [35, 5, 10]
    assert [len(own) for own in scenes.values()] == [70, 10, 20]


def test_a_question_that_only_one_conversation_has_is_not_kept_for_the_export():
    def scene(name):
        questions = (Question("What does Ana need?", kind="desire"), Question(f"Has Ana {name}?", kind="belief"))
        return Scene(name, ("Ana: Hi.",), questions, name)

    assert usual_questions([scene("asthma"), scene("debts")]) == {"desire": "What does <partner> need?"}


@pytest.mark.parametrize(
    ("trained", "scored"),
    [
        (
            lambda n: {"text": f"\n\nHuman: ask {n}\n\nAssistant: reply {n}"},
            lambda n: {
                "chosen": f"\n\nHuman: ask {n}\n\nAssistant: reply {n}",
                "rejected": f"\n\nHuman: ask {n}\n\nAssistant: no",
            },
        ),
        (lambda n: conversation(f"open {n}", "a", f"ask {n}", "b"), lambda n: conversation(f"ask {n}", "b")),
        (
            lambda n: {"system": f"doc {n}", "question": "Is it rude?", "answer": "no"},
            lambda n: {"context": f"doc {n}", "question": "Is it rude?", "answer": "no"},
        ),
    ],
    ids=["a transcript as text", "a later exchange", "a document in another field"],
)
def test_a_trained_row_is_known_in_another_layout(load, trained, scored):
    data = load(list(map(trained, range(20))), val_rows=list(map(scored, range(15, 25))))
    assert (data.seen_counts()["val"], len(data.examples["val"])) == (5, 5)


def test_groups_too_large_for_the_share_are_refused(load):
    rows = [conversation(f"ask {n}", "a", group=("control", "treated")[n % 2]) for n in range(100)]
    with pytest.raises(InputError, match=r"asks for 10 of 100 examples, but the smallest group .* has 50"):
        load(rows).setup("fit")
