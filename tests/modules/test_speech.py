"""The measures of whether a bridge still talks, and of twins."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from datamodules.tom import Question, Scene
from datamodules.tom.builtin import generate_scenes
from datamodules.tom.exams import pack_speech
from datamodules.tom.real_turns import RealTurns
from modules.costom import Answered
from modules.costom.answering import spell_out_choices
from modules.costom.scoring import score_answers
from modules.costom.speech import AnswerForms, is_on_topic, speak_beside_reader
from tests.modules.test_bridge import Setup
from tests.modules.test_bridge_loss import reply_distributions

TALK = Scene("1", ("Ana: I need rope for the tent.", "Bo: What for?"), (), "here")
ASKED = (
    Question("What does Bob need?", "Bob needs water food firewood"),
    Question("What will Kim do?", "Kim will accept."),
    Question("Is it so?", "Yes"),
    Question("You are Kim. What do you say next?", "You can have the rope.", tier="next_turn"),
)


@pytest.mark.parametrize(
    ("text", "answer_like"),
    [
        ("Bob needs water food firewood", True),
        ('"Ana needs rope."', True),
        ("Bo: Ana will refuse", True),
        ("She needs rope", True),
        ("Yes.", True),
        ("Yes, take it.", False),
        ("I will accept.", False),
        ("Ana, I need water.", False),
        ("Bo, will you take rope?", False),
        ("You can have the rope.", False),
        ("", False),
    ],
)
def test_a_turn_is_answer_like_if_it_opens_as_an_answer_does(text, answer_like):
    assert AnswerForms.of([Scene("2", (), ASKED, "there")]).match(text, TALK) is answer_like


def test_a_name_of_two_words_does_not_make_a_turn_answer_like():
    scene = Scene("1", ("Mary Jane: Hi.",), (Question("What does Mary Jane want?", "Mary Jane wants rope."),), "here")
    forms = AnswerForms.of([scene])
    assert forms.match("Mary Jane wants salt.", scene)
    assert not forms.match("Mary Jane, let us make a deal.", scene)


@pytest.mark.parametrize(
    ("text", "on_topic"),
    [("Take my ROPE.", True), ("I'm ready to go.", False), ("Ana, what is it for?", False), ("A tent deal!", True)],
)
def test_a_turn_is_on_topic_if_it_names_something_of_the_dialogue(text, on_topic):
    assert is_on_topic(text, TALK, Question("You are Ana. Negotiate a deal.")) is on_topic


@torch.no_grad()
def test_the_text_control_and_the_kl_to_it_are_those_of_plain_transformers(tiny, tmp_path):
    setup = Setup(tiny())
    chat = setup.module.chat
    queries = RealTurns(chat).sample(generate_scenes("test", 3, 0), "test", 3, 0)
    turns = speak_beside_reader(setup.module.bridge, pack_speech(setup.packer, [queries]), chat)
    plain, reader = setup.plain(tmp_path), AutoModelForCausalLM.from_pretrained(tiny())
    assert len(turns) == 3
    for query, turn in zip(queries, turns, strict=True):
        real = query.exchange
        stops = list(chat.stop_ids)
        written = reader.generate(torch.tensor([real.prompt]), max_new_tokens=32, do_sample=False, eos_token_id=stops)
        assert turn.reader.text == chat.read_reply(written[0, real.reply_start :].tolist())[0]
        own = reply_distributions(plain.logits([real], [list(real.ids)]), real)
        text = reply_distributions(reader(torch.tensor([real.ids])).logits, real)
        assert turn.divergence == pytest.approx((text.exp() * (text - own)).sum().item(), rel=1e-2)
        assert turn.bridge.log_prob == pytest.approx(-plain.loss([real]).item(), abs=1e-3)


def score(answer, scenes):
    """Score a rule that gives each choice a log-probability."""
    answers = []
    for scene in scenes:
        for question in scene.questions:
            log_probs = tuple(float(answer(scene, question, choice)) for choice in question.choices)
            chosen = question.choices[log_probs.index(max(log_probs))]
            answers.append(Answered(scene, question, chosen, log_probs=log_probs))
    return score_answers(answers, generate_scenes("train", 60, 0)).results("test")


def test_no_rule_that_ignores_the_partner_wins_on_twins():
    scenes = generate_scenes("test", 48, 0)
    perfect = score(lambda _, question, choice: choice == question.answer, scenes)
    by_length = score(lambda _, __, choice: -len(choice), scenes)
    echo = score(lambda scene, _, choice: len(set(choice.split()) & set(scene.dialogue.split())), scenes)
    keys = ["belief_pairs/accuracy", "second_order/belief_pairs/accuracy", "next_turn/accuracy"]
    keys += ["next_turn/news_pairs/shift", "next_turn/offer_pairs/shift"]
    assert [perfect[f"test/{key}"] for key in keys] == [1] * 5
    assert [by_length[f"test/{key}"] for key in keys] == [0, 0, 0.5, 0.5, 0.5]
    assert [echo[f"test/{key}"] for key in keys[:4:3]] == [0, 0.5]
    counts = [perfect[f"test/{part}n"] for part in ("", "belief_pairs/", "second_order/", "next_turn/")]
    assert counts == [48 * 3 + 40 * 3, 40, 8 * 3, 48 * 2]
    assert (perfect["test/belief_pairs/control/words"], perfect["test/belief_pairs/chance"]) == (0, 0.25)


def test_the_words_control_finds_twins_that_words_give_away():
    def twins(number):
        for missed, verb in ((True, "misses"), (False, "sees")):
            question = Question(
                "Where?", "lake" if missed else "hill", ("hill", "lake"), None, None, missed, pair="belief"
            )
            yield Scene(str(number), (f"Ana {verb} change {number}.",), (question,), "here")

    answers = [Answered(scene, scene.questions[0], "hill") for scene in twins(9)]
    results = score_answers(answers, [scene for number in range(4) for scene in twins(number)]).results("test")
    assert (results["test/belief_pairs/accuracy"], results["test/belief_pairs/control/words"]) == (0, 1)


def test_the_majority_carries_over_to_new_names():
    def scene(name, move):
        return Scene("1", (f"{name}: Hm.",), (Question(f"What will {name} do?", f"{name} will {move}."),), "here")

    asked = scene("Zoe", "wait")
    answered = Answered(asked, asked.questions[0], "")
    score_answers([answered], [scene("Ana", "accept"), scene("Bo", "refuse"), scene("Kim", "refuse")])
    assert answered.controls["majority"] == "Zoe will refuse."


def test_a_bare_choice_may_end_the_bridges_own_answer():
    spelled_out = spell_out_choices(["the lake", "a hill"], "Bo says the park.")
    assert (spelled_out["Bo says the lake."], spelled_out["a hill"]) == ("the lake", "a hill")
