import re
from collections import Counter
from dataclasses import astuple, is_dataclass

import pytest

from datamodules.tom import builtin_wording as phrases
from datamodules.tom.builtin import generate_scenes
from datamodules.tom.scene import by_conversation, speakers_in

SPLITS = ("train", "val", "test")


def wordings(value):
    value = astuple(value) if is_dataclass(value) and not isinstance(value, type) else value
    if isinstance(value, dict) and "train" in value:
        yield value
    elif isinstance(value, dict | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from wordings(each)


def is_one_of(turn, split, *wording):
    return any(re.fullmatch(re.sub(r"\\{\w+\\}", r"\\w+", re.escape(form)), turn) for w in wording for form in w[split])


def follow(scene, facts, split):
    """Return the true claim, the last that the listener heard, and the last that they were seen to hear."""
    gaps = (phrases.LEAVING, phrases.NOT_LISTENING, phrases.ASIDE)
    away = aside = hiding = False
    secret = latest = heard = seen_to_hear = None
    for turn in scene.turns[2:]:
        if is_one_of(turn, split, *(gap.begins for gap in gaps)):
            away, aside = True, is_one_of(turn, split, phrases.ASIDE.begins)
        away &= not is_one_of(turn, split, *(gap.ends for gap in gaps))
        hiding |= is_one_of(turn, split, phrases.EAVESDROPPING)
        for fact in facts & set(re.findall(r"\w+", turn.partition(":")[2])):
            latest = fact
            secret = fact if away and aside else secret
            heard = fact if hiding or not away else heard
            seen_to_hear = seen_to_hear if away else fact
    return secret or latest, heard, seen_to_hear


def last_word(text):
    return re.findall(r"\w+", text)[-1]


def claim_turn(scene, choice):
    return next(number for number, turn in enumerate(scene.turns) if re.search(rf" {last_word(choice)}\b", turn))


def test_no_phrase_and_no_name_of_one_split_is_in_another():
    found = list(wordings({name: value for name, value in vars(phrases).items() if name.isupper()}))
    assert len(found) >= 20
    for by_split in (
        [{phrase for each in found for phrase in each[split]} for split in SPLITS],
        [{name for scene in generate_scenes(split, 200, 0) for name in speakers_in(scene.turns)} for split in SPLITS],
    ):
        train, val, test = by_split
        assert min(map(len, by_split)) > 30
        assert not (train & val or train & test or val & test)


def test_the_seed_decides_the_dialogues():
    assert generate_scenes("test", 5, 1) == generate_scenes("test", 5, 1) != generate_scenes("test", 5, 2)


@pytest.mark.parametrize("split", SPLITS)
def test_beliefs_and_news_are_those_of_someone_who_follows_the_turns(split):
    checked = Counter()
    for scene in generate_scenes(split, 120, seed=0):
        beliefs = [question for question in scene.questions if question.kind in ("belief", "eavesdropper")]
        for question in beliefs:
            truth, heard, seen_to_hear = follow(scene, set(map(last_word, question.choices)), split)
            if "expects" in question.text:
                expected = seen_to_hear
            else:
                expected = truth if question.agent in ("offerer", "persuader") else heard
            assert last_word(question.answer) == expected
            speaker = next(turn for turn in scene.turns if re.search(rf" {truth}\b", turn)).partition(":")[0]
            about_speaker = question.agent in ("offerer", "persuader") or "expects" in question.text
            assert question.answer.startswith(f"{speaker} ") == about_speaker
            assert question.false_belief in (None, expected != truth)
            checked[question.tier, question.false_belief] += 1
        for question in (question for question in scene.questions if question.kind == "news"):
            assert truth in question.answer
            assert bool(re.search("missed|away", question.answer)) == (heard != truth)
    assert len(checked) == 6
    assert checked["main", True] == checked["main", False] >= 100


@pytest.mark.parametrize("split", ["train", "test"])
def test_desires_and_fitting_offers_are_what_that_speaker_said(split):
    for scene in generate_scenes(split, 60, seed=0):
        said = dict(turn.split(": ") for turn in scene.turns[:2])
        for question in scene.questions:
            if question.kind == "desire":
                assert last_word(question.answer) in said[question.answer.split()[0]]
            if question.kind == "offer":
                [wish] = set(re.findall(r"\w+", question.answer)) - set.intersection(
                    *(set(re.findall(r"\w+", choice)) for choice in question.choices)
                )
                [partner] = said.keys() - {question.speaker}
                assert wish in said[partner] and wish not in said[question.speaker]


def test_training_alone_asks_for_one_speakers_wish_on_both_openings():
    def paired_wishes(scenes):
        return [question for scene in scenes for question in scene.questions if question.pair == "desire"]

    assert not paired_wishes(generate_scenes("test", 20, seed=0))
    for conversation in by_conversation(generate_scenes("train", 20, seed=0)):
        own, other = paired_wishes(conversation)
        assert own.text == other.text
        assert sorted([own.answer, other.answer]) == list(own.choices) == list(other.choices)


def test_twins_have_the_same_sentences_and_opposite_beliefs():
    for first, second, *_ in by_conversation(generate_scenes("test", 60, seed=0)):
        assert sorted(first.turns) == sorted(second.turns)
        own, other = first.questions[0], second.questions[0]
        assert (own.text, own.choices) == (other.text, other.choices)
        assert own.answer != other.answer and own.false_belief != other.false_belief


def test_neither_a_claims_place_nor_an_intention_can_be_guessed():
    places, intentions = Counter(), Counter()
    for scene in generate_scenes("train", 600, seed=0):
        for question in scene.questions:
            if question.kind == "intention":
                intentions[last_word(question.answer)] += 1
            if question.false_belief:
                first_claim = min(question.choices, key=lambda choice: claim_turn(scene, choice))
                places[first_claim == question.answer] += 1
    assert list(intentions.values()) == [200] * 3
    assert min(places.values()) > 50  # the believed claim is not always the first


@pytest.mark.parametrize("split", ["val", "test"])
def test_held_out_twins_have_their_claims_at_the_same_turns_unless_an_aside_comes_first(split):
    moved = []
    for first, second, *_ in by_conversation(generate_scenes(split, 120, seed=0)):
        choices = first.questions[0].choices
        if any(claim_turn(first, choice) != claim_turn(second, choice) for choice in choices):
            moved.append(first)
    assert 0 < len(moved) < 24
    assert all(is_one_of(scene.turns[2], split, phrases.ASIDE.begins) for scene in moved)


def test_no_phrase_names_a_place_or_a_time_of_its_own():
    facts = {last_word(fact) for topic in phrases.TOPICS for fact in topic.facts}
    found = wordings({name: value for name, value in vars(phrases).items() if name.isupper()})
    words = {word for wording in found for forms in wording.values() for word in re.findall(r"\w+", " ".join(forms))}
    assert not words & facts
