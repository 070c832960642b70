from dataclasses import replace

import pytest
import torch

from benchmarks.plain_bridge import PlainBridge
from datamodules.tom import Question, Scene, ToMDataModule
from datamodules.tom.batches import encode_scenes
from modules.costom import CoSToM
from modules.costom.answering import answer_quiz

TURNS = ("Alice: I need water.", "Bob: Give me the rope.", "Alice: What a week. No deal.", "Bob: Fine by me.")
QUESTIONS = (
    Question("What does Alice want?", "water"),
    Question("What does Bob want?", "the rope", ("the rope", "the", "salt and oil")),
    Question("Alice: What a week?", "so it is"),  # begins like the next turn
)
SCENES = [
    Scene("1", TURNS[:2], QUESTIONS, "here"),
    Scene("1", TURNS, QUESTIONS, "here"),
    Scene("2", ("Alice: I need wood.", *TURNS[1:3]), QUESTIONS[:2], "here"),
]


class Setup:
    """A bridge whose adapter has moved away from zero, as after training."""

    def __init__(self, folder, read_layer=2, write_layer=0, data=None, **model):
        torch.manual_seed(0)
        self.module = module = CoSToM(read_layer, write_layer, name=folder, lora_rank=2, lora_alpha=4, **model)
        module.configure_model()
        module.eval()
        for name, weight in module.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(weight, std=0.1)
        self.packer = ToMDataModule(module.chat, **(data or {})).packer
        self.queries = encode_scenes(SCENES, module.chat, 256, 6)
        self.exchanges = [query.exchange for query in self.queries]

    def plain(self, folder):
        module = self.module
        module.export(folder)
        layers = module.read_layer, module.write_layer
        return PlainBridge(module.source.base, str(folder), *layers, self.packer.placeholder_id).eval()

    def log_probs(self, scenes):
        queries = encode_scenes(scenes, self.module.chat, 256, 6)
        return self.module.bridge.log_probs(self.packer.replies([query.exchange for query in queries]))


def gradients(model):
    return {name.split("base_model.")[-1]: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_equals_plain(setup, folder):
    loss = setup.module.loss(setup.packer.replies(setup.exchanges))
    loss.total.backward()
    plain = setup.plain(folder)
    expected = sum(plain.loss([each]) for each in setup.exchanges)
    expected.backward()

    assert loss.count == sum(len(each.ids) - each.reply_start for each in setup.exchanges)
    torch.testing.assert_close(loss.total, expected, rtol=1e-5, atol=0)
    ours, theirs = gradients(setup.module), gradients(plain)
    assert ours.keys() == theirs.keys()
    assert ours
    for name, gradient in theirs.items():
        assert (ours[name] - gradient).norm() < 1e-3 * gradient.norm(), name


@pytest.mark.parametrize("checkpointing", [False, True])
def test_loss_and_gradients_equal_the_plain_reference(any_model, checkpointing, tmp_path):
    assert_equals_plain(Setup(any_model, gradient_checkpointing=checkpointing), tmp_path)


@pytest.mark.parametrize("layers", [(0, 0), (1, 2), (2, 2), (3, 1)])
@pytest.mark.parametrize("data", [{"layout": "flat"}, {"max_row_tokens": 100}])
def test_other_layers_and_layouts_equal_the_plain_reference(tiny, layers, data, tmp_path):
    assert_equals_plain(Setup(tiny("qwen2"), *layers, data, gradient_checkpointing=True), tmp_path)


def test_checkpointing_recomputes_blocks_with_the_same_dropout(tiny):
    def run(checkpointing):
        setup = Setup(tiny("gpt2"), lora_dropout=0.3, gradient_checkpointing=checkpointing)
        calls = []
        setup.module.train().backbone.taps.blocks[1].ln_1.register_forward_hook(lambda *_: calls.append(1))
        setup.module.loss(setup.packer.replies(setup.exchanges)).total.backward()
        return len(calls), gradients(setup.module)

    (plain_calls, expected), (calls, found) = run(False), run(True)
    assert (plain_calls, calls) == (2, 4)
    torch.testing.assert_close(found, expected)


@torch.no_grad()
def test_answers_equal_those_of_the_plain_reference_without_a_cache(any_model, tmp_path):
    setup = Setup(any_model, data={"max_row_tokens": 120})
    plain, chat = setup.plain(tmp_path), setup.module.chat
    limits = [1 + 3 * n % 7 for n in range(len(setup.queries))]  # replies end at different steps
    replies = setup.module.bridge.generate(setup.packer.prompts(setup.exchanges), limits, chat.stop_ids)
    answers = answer_quiz(setup.module.bridge, setup.packer.quiz([setup.queries]), chat)

    for query, limit, reply, answered in zip(setup.queries, limits, replies, answers, strict=True):
        ids = list(query.exchange.prompt)
        for _ in range(limit):
            ids.append(int(plain.logits([query.exchange], [ids])[0, -1].argmax()))
            if ids[-1] in chat.stop_ids:
                break
        assert reply == ids[query.exchange.reply_start :]
        if query.options:
            likeliest = torch.stack([plain.loss([option]) for option in query.options]).argmin()
            assert answered.answer == query.question.choices[likeliest]


def test_the_decoder_learns_of_the_dialogue_only_through_the_patch(any_model, monkeypatch):
    setup = Setup(any_model)
    one, two = ([Scene("1", (f"Alice: I need {count}.",), QUESTIONS, "here")] for count in (1, 2))
    assert not torch.allclose(setup.log_probs(one), setup.log_probs(two))

    backbone = setup.module.backbone
    read = backbone.states
    states = []
    monkeypatch.setattr(backbone, "states", lambda *args: states.append(read(*args)) or states[0])
    assert torch.equal(setup.log_probs(one), setup.log_probs(two))


def test_a_question_sees_nothing_beyond_its_round(any_model):
    setup = Setup(any_model)
    alone = setup.log_probs(SCENES[:1])
    for later in (TURNS[2:], ("Bob: Count me out.",)):
        together = setup.log_probs([SCENES[0], replace(SCENES[1], turns=(*TURNS[:2], *later))])
        torch.testing.assert_close(together[: len(alone)], alone, rtol=1e-4, atol=1e-4)


def test_one_pass_holds_a_conversation_once(tiny):
    setup = Setup(tiny())
    rows = setup.packer.replies(setup.exchanges[:6]).rows
    longest = setup.exchanges[5].context
    assert rows.encoder.input_ids.shape == (1, longest.stop)
    assert len(rows.placeholders) == longest.stop - longest.start


@torch.no_grad()
def test_the_untrained_control_is_the_bridge_before_training(tiny):
    setup, fresh = Setup(tiny()), CoSToM(2, 0, name=tiny())
    fresh.configure_model()
    batch = setup.packer.replies(setup.exchanges)
    torch.testing.assert_close(
        replace(setup.module.bridge, trained=False).log_probs(batch), fresh.bridge.log_probs(batch)
    )
    assert not torch.allclose(setup.module.bridge.log_probs(batch), fresh.bridge.log_probs(batch))
