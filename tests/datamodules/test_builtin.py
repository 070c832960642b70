from collections import Counter, defaultdict
from dataclasses import astuple

import pytest

from datamodules.tom import builtin_wording
from datamodules.tom.builtin import generate_scenes
from datamodules.tom.builtin_wording import ASIDE, LEAVES, NEGOTIATION, PERSUASION, RETURNS
from modules.evaluation import guess_from_words


def subject(question):
    return question.answer.split()[-1]


def wordings(value):
    if isinstance(value, dict) and "train" in value:
        yield value
    elif isinstance(value, dict | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from wordings(each)


def test_no_phrase_of_one_split_is_in_another():
    found = list(
        wordings((astuple(NEGOTIATION), astuple(PERSUASION), LEAVES, RETURNS, ASIDE, builtin_wording.SMALL_TALK))
    )
    train, val, test = ({phrase for each in found for phrase in each[split]} for split in ("train", "val", "test"))
    assert len(found) == 16
    assert not (train & val or train & test or val & test)


def test_the_seed_decides_the_dialogues():
    assert generate_scenes("test", 5, 1) == generate_scenes("test", 5, 1) != generate_scenes("test", 5, 2)


@pytest.mark.parametrize("split", ["train", "val", "test"])
def test_beliefs_are_those_of_a_listener_who_follows_the_turns(split):
    for scene in generate_scenes(split, 200, seed=0):
        speakers, listeners = (question for question in scene.questions if question.kind == "belief")
        away, heard, secret, latest = False, None, None, None
        for turn in scene.turns:
            text = turn.split(": ", 1)[1]
            away = text in LEAVES[split] or (away and text not in RETURNS[split])
            for fact in {choice.split()[-1] for choice in listeners.choices} & set(text.rstrip(".").split()):
                if text.startswith("("):
                    secret = fact
                else:
                    latest, heard = fact, heard if away else fact
        assert (subject(speakers), subject(listeners)) == (secret or latest, heard)
        assert listeners.false_belief == (subject(speakers) != heard)


def test_desires_are_what_each_speaker_said():
    for scene in generate_scenes("test", 100, seed=0):
        for question in scene.questions[:2]:
            [turn] = (turn for turn in scene.turns[:2] if turn.split(":")[0] in question.text)
            assert subject(question) in turn


def test_answers_are_balanced():
    counts = defaultdict(Counter)
    for scene in generate_scenes("train", 480, seed=0):
        for question in scene.questions:
            counts[question.kind, question.agent, question.false_belief][subject(question)] += 1
    assert all(len(answers) >= 3 and len(set(answers.values())) == 1 for answers in counts.values())


def test_words_alone_do_not_give_false_beliefs_away():
    train, test = (
        [
            (scene.dialogue + q.text, q)
            for scene in generate_scenes(split, 2000, 0)
            for q in scene.questions
            if q.false_belief
        ]
        for split in ("train", "test")
    )
    for asked in (test, train[500:]):  # in new wording, and in the known one
        guesses = guess_from_words(
            [(text, q.answer) for text, q in train[:500]], [(text, q.choices) for text, q in asked]
        )
        assert sum(guess == q.answer for guess, (_, q) in zip(guesses, asked, strict=True)) / len(
            asked
        ) == pytest.approx(0.5, abs=0.06)
