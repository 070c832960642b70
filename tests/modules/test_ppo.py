import math

import pytest
import torch
from scipy.stats import chisquare
from transformers import AutoModelForSequenceClassification, AutoTokenizer, BertConfig

from datamodules import InputError
from datamodules.ppo import Prompt
from datamodules.text import Conversation
from modules.backbone import Sampler
from modules.ppo.experience import Estimates
from modules.ppo.objective import EpisodeBatch, Objective, Scale
from modules.rl.episodes import Episode
from modules.rl.opening import open_reward
from random_models import VOCABULARY, make_tokenizer

SETTINGS = {"kl_coef": 0.1, "missing_eos_penalty": 1.0, "normalise_reward": True, "gamma": 1.0, "lam": 0.5}
OBJECTIVE = Objective(**SETTINGS, clip=0.2, value_clip=0.2, value_coef=0.5)


def episode(reward, log_ratios, values, finished=True):
    ratios = torch.tensor(log_ratios)
    return Episode([7] * len(values), "", finished, True, reward, 0, ratios - 1, ratios * 0 - 1, torch.tensor(values))


def prompt(text="Bob needs", **columns):
    return Prompt(0, Conversation("row 1", [{"role": "user", "content": text}], ()), columns, [1], 5)


def test_advantages_and_returns_are_those_worked_out_on_paper():
    # Scores are (5 - 1) / 2 = 2, and (1 - 1) / 2 - 1 = -1 for the reply that was cut.
    # First: rewards -0.1, 0.2, 2; td_residuals 0.4, 0.7, 0.5; advantages 0.4 + 0.95 / 2, 0.7 + 0.5 / 2, 0.5.
    episodes = [episode(5, [1.0, -2.0, 0.0], [0.5, 1.0, 1.5]), episode(1, [3.0], [0.2], finished=False)]
    found = Estimates("", episodes, OBJECTIVE, Scale(1, 2))
    raw = torch.tensor([0.875, 0.95, 0.5, -1.5])
    torch.testing.assert_close(torch.cat(found.returns), torch.tensor([1.375, 1.95, 2.0, -1.3]))
    torch.testing.assert_close(torch.cat(found.advantages), (raw - 0.20625) / math.sqrt(0.9994922))
    assert found.metrics["explained_variance"] == pytest.approx(1 - 0.9994922 / 1.8332422, abs=1e-5)
    assert (found.metrics["kl"], found.metrics["unfinished"]) == (1, 0.5)


def test_a_discount_shrinks_what_comes_later():
    objective = Objective(**SETTINGS | {"gamma": 0.5, "lam": 1}, clip=0, value_clip=0, value_coef=0)
    _, [returns] = objective.estimate([episode(8, [0.0] * 3, [9.0, -4.0, 1.0])], Scale())
    assert returns.tolist() == [2, 4, 8]


def test_losses_and_their_gradients_are_those_worked_out_on_paper():
    ratios, advantages = torch.tensor([1.5, 0.5, 1.5, 0.5]), torch.tensor([2.0, 2.0, -1.0, -1.0])
    log_probs, values = ratios.log().requires_grad_(), torch.tensor([1.0, 0.1, -1.0, 0.5], requires_grad=True)
    loss = OBJECTIVE.loss(
        log_probs, values, EpisodeBatch(None, torch.zeros(4), torch.zeros(4), advantages, torch.ones(4))
    )
    # Policy: -2.4 (clipped), -1, 1.5, 0.8 (clipped). Value, halved: 0.64 (clipped), 0.81, 4, 0.64 (clipped).
    figures = {name: each.item() for name, each in loss.metrics.items()}
    assert (figures["policy_loss"], figures["value_loss"]) == pytest.approx((-1.1, 3.045))
    assert (loss.total.item(), loss.count, figures["clip_fraction"]) == pytest.approx((-1.1 + 3.045 / 2, 4, 2))
    loss.total.backward()
    assert log_probs.grad.tolist() == pytest.approx([0, -1, 1.5, 0])
    assert values.grad.tolist() == pytest.approx([0, -0.45, -1, 0])


def test_the_sampler_draws_from_the_whole_tempered_distribution():
    logits, n = torch.tensor([2.0, -math.inf, 0.0, -3.0, 1.0]), 4000
    sampler = Sampler(list(map(str, range(n))), 1, 2.0, torch.device("cpu"))
    counts = sampler(logits.expand(n, -1), torch.arange(n)).bincount()
    expected = torch.distributions.Categorical(logits=logits.double() / 2)
    assert counts[1] == 0
    assert chisquare(counts[expected.probs > 0], n * expected.probs[expected.probs > 0]).pvalue > 0.01
    assert sampler.entropies[0, 0].item() == pytest.approx(expected.entropy().item(), abs=1e-5)


@pytest.mark.parametrize(("labels", "label"), [(1, None), (2, None), (3, "label_0")])
@torch.no_grad()
def test_a_classifier_scores_a_batch_as_it_does_each_text_with_its_own_tokenizer(tmp_path, labels, label):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = BertConfig(vocab_size=VOCABULARY, num_labels=labels, initializer_range=1.0, pad_token_id=1, **sizes)
    (model := AutoModelForSequenceClassification.from_config(config).eval()).save_pretrained(tmp_path)
    make_tokenizer(None).save_pretrained(tmp_path)
    reward, answers = open_reward(str(tmp_path), label, None, False), ["rope", "the water and the salt", ""]
    reward.load(torch.device("cpu"), torch.float32)
    tokenizer, expected = AutoTokenizer.from_pretrained(tmp_path), []
    for text in answers:
        logits = model(**tokenizer([("Bob needs", text) if labels == 1 else text], return_tensors="pt")).logits[0]
        expected.append(logits.item() if labels == 1 else logits.double().softmax(0)[0 if label else 1].logit().item())
    assert reward([prompt()] * 3, answers) == pytest.approx(expected, abs=1e-4)


def test_a_function_gets_the_columns_that_it_names():
    reward = open_reward(lambda prompts, completions, gold: map(str.__eq__, completions, gold), None, None, False)
    assert reward([prompt(gold="a", other=1), prompt(gold="b")], ["a", "a"]) == [1, 0]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda prompts, completions: [math.inf], "The reward is inf for the reply 'rope' to row 1"),
        (lambda prompts, completions: {}["key"], r"raised KeyError: 'key', at .*test_ppo.py, line"),
        (lambda prompts, completions: 1.0, "must return a number for each reply"),
        (lambda prompts, completions: [1, 2], "must return a number for each reply"),
        (lambda prompts, completions: [None], "must return a number for each reply"),
        (lambda prompts, completions, gold: [0], "required argument: 'gold'. The data has no columns"),
    ],
)
def test_a_faulty_function_is_named_with_its_fault(function, message):
    with pytest.raises(InputError, match=message):
        open_reward(function, None, None, False)([prompt()], ["rope"])


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "gpt2"])
@torch.no_grad()
def test_a_causal_classifier_scores_on_a_tree_as_hugging_face_does_alone(tiny, tmp_path, architecture):
    (model := AutoModelForSequenceClassification.from_pretrained(tiny(architecture), num_labels=1)).save_pretrained(
        tmp_path
    )
    (tokenizer := make_tokenizer(None)).save_pretrained(tmp_path)
    reward = open_reward(str(tmp_path), None, "reply", False)
    reward.load(torch.device("cpu"), torch.float32)
    answers = ["Bob needs the water. " * 5 + end for end in ("Rope", "And the salt too", "")]
    expected = [model(**tokenizer(each, return_tensors="pt")).logits.item() for each in answers]
    prompts = [Prompt(0, Conversation("row 1", [{"role": "user", "content": "Hi"}], ()), {}, [1], 5)] * 3
    assert reward(prompts, answers) == pytest.approx(expected, abs=1e-4)
