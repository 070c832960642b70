"""The terms beside the paper's loss, against the plain reference and plain transformers."""

import random

import pytest
import torch
from transformers import AutoModelForCausalLM

from datamodules import InputError
from datamodules.tom import Question, Scene, ToMDataModule
from datamodules.tom.batches import encode_scenes
from datamodules.tom.builtin import generate_scenes
from datamodules.tom.campsite import ask_belief, ask_desire
from datamodules.tom.lessons import LessonSampler, pack_lessons
from datamodules.tom.real_turns import RealTurns
from datamodules.tom.scene import by_conversation
from modules.costom import CoSToM
from tests.modules.test_bridge import Setup, gradients

STORY = Scene("story", ("Ana looks away.",), (Question("Why?", "rain"),), "here")


def draw_lessons(module, conversations, has_fitting_turns=True):
    loss_inputs = module.loss_weights.loss_inputs
    sampler = LessonSampler(loss_inputs, None, RealTurns(module.chat), has_fitting_turns)
    encoded = [encode_scenes(each, module.chat, 512, 6, choices=loss_inputs.wrong_choices) for each in conversations]
    return [sampler.draw(queries, random.Random(0)) for queries in encoded]


def reply_distributions(logits, exchange):
    return logits[0, exchange.reply_start - 1 : len(exchange.ids) - 1].log_softmax(-1)


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "bloom"])
def test_every_term_and_the_gradient_equal_the_plain_reference(tiny, architecture, tmp_path):
    setup = Setup(tiny(architecture), 2, 1, anchor=0.7, contrast=1.5, turns=0.3)
    lessons = draw_lessons(setup.module, [*by_conversation(generate_scenes("test", 2, 0)), [STORY]])
    loss = setup.module.loss(pack_lessons(setup.packer, lessons))
    loss.total.backward()

    plain, reader = setup.plain(tmp_path), AutoModelForCausalLM.from_pretrained(tiny(architecture))
    expected = dict.fromkeys(("answer_loss", "turns", "anchor", "contrast"), 0)
    for lesson in lessons:
        expected["answer_loss"] += sum(plain.loss([query.exchange]) for query in lesson.queries)
        expected["turns"] += sum(plain.loss([query.exchange]) for query in lesson.turns)
        turn = lesson.anchor_turn.exchange
        own = reply_distributions(plain.logits([turn], [list(turn.ids)]), turn)
        text = reply_distributions(reader(torch.tensor([turn.ids])).logits.detach(), turn)
        expected["anchor"] += (text.exp() * (text - own)).sum()
        twins = {}
        for query in (query for query in [*lesson.queries, *lesson.turns] if query.options):
            scores = -torch.stack([plain.loss([option]) for option in query.options])
            right = query.question.choices.index(query.question.answer)
            expected["contrast"] -= scores.log_softmax(0)[right]
            if query.question.pair:
                twins.setdefault(query.question.pair, []).append(scores[right] - scores[1 - right])
        for first, second in twins.values():
            expected["contrast"] -= 2 * sum(map(torch.nn.functional.logsigmoid, (first, second, first + second)))
    total = expected["answer_loss"] + 0.7 * expected["anchor"] + 1.5 * expected["contrast"] + 0.3 * expected["turns"]
    total.backward()

    torch.testing.assert_close(loss.metrics, expected, rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(loss.total, total, rtol=1e-5, atol=0)
    assert loss.count == sum(query.exchange.reply_length for lesson in lessons for query in lesson.queries)
    ours = gradients(setup.module)
    for name, gradient in gradients(plain).items():
        assert (ours[name] - gradient).norm() < 2e-3 * gradient.norm(), name


def test_an_anchor_of_0_is_the_papers_loss(tiny, tmp_path):
    setup = Setup(tiny(), anchor=0)
    [lesson] = draw_lessons(setup.module, [generate_scenes("test", 1, 0)])
    plain = setup.plain(tmp_path)
    expected = sum(plain.loss([query.exchange]) for query in lesson.queries)
    torch.testing.assert_close(setup.module.loss(pack_lessons(setup.packer, [lesson])).total, expected)
    assert {query.question.kind for query in lesson.queries} == {"belief", "desire", "intention"}


def test_without_fitting_turns_the_real_one_is_taught_but_never_a_borrowed_one(tiny):
    talk = Scene("talk", ("Ana: I need rope.", "Bo: Take it."), STORY.questions, "here")
    spoken, told = draw_lessons(CoSToM(name=tiny(), turns=1), [[talk], [STORY]], has_fitting_turns=False)
    [turn] = spoken.turns
    assert (turn.scene.turns, turn.question.answer) == (talk.turns[:1], "Take it.")
    assert told.anchor_turn and not told.turns


def test_a_lesson_teaches_one_pair_of_fitting_turns(tiny):
    lessons = draw_lessons(CoSToM(name=tiny()), by_conversation(generate_scenes("train", 12, 0)))
    for first, second in (lesson.turns for lesson in lessons):
        assert first.scene.turns != second.scene.turns
        assert {first.question.answer, second.question.answer} == set(first.question.choices)
    assert {lesson.turns[0].question.kind for lesson in lessons} == {"news", "offer"}


@pytest.mark.parametrize(
    ("ranking", "taught"),
    [
        ("water food unknown", "Alice, you need water, so you can have my water."),
        ("unknown unknown food", "Alice, which supplies do you need most?"),
    ],
)
def test_a_campsite_negotiation_teaches_a_turn_that_suits_the_partner(tiny, ranking, taught):
    questions = (ask_desire(0, ranking.split()), ask_belief(0, ["firewood", "food", "water"]))
    talk = Scene("talk", ("Alice: I am thirsty.", "Bob: I am cold."), questions, "here")
    [lesson] = draw_lessons(CoSToM(name=tiny(), turns=1), [[talk]], has_fitting_turns=False)
    [turn] = lesson.turns
    assert (turn.scene.turns, turn.question.answer) == (talk.turns, taught)
    assert turn.question.text.startswith("You are Bob.")


def test_an_export_keeps_its_weights_until_they_are_set(tiny, tmp_path):
    Setup(tiny(), anchor=0.5, contrast=2, turns=1).module.export(tmp_path)
    found = [vars(CoSToM(name=str(tmp_path), **given).loss_weights) for given in ({}, {"anchor": 3}, {"anchor": 0})]
    assert [tuple(weights.values()) for weights in found] == [(0.5, 2, 1), (3, 2, 1), (0, 0, 0)]
    with pytest.raises(InputError, match="anchor"):
        CoSToM(name=tiny(), anchor=-1)


def test_nameless_speakers_are_trained_on_under_drawn_names(chat, public_data):
    data = ToMDataModule(chat, "casino", str(public_data / "casino"), max_length=4096)
    data.scenes["train"] = data.scenes["train"][:60]
    data.scenes["val"] = data.scenes["test"] = []
    data.setup("fit")
    lessons = [lesson for lessons in data.train_dataloader().global_batches(0) for lesson in lessons]
    subjects = [{query.question.answer.split()[0] for query in lesson.queries} for lesson in lessons]
    assert len(set().union(*subjects)) > 6
    for lesson, names in zip(lessons, subjects, strict=True):
        assert names <= {turn.partition(":")[0] for query in lesson.queries for turn in query.scene.turns}
