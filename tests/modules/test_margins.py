"""A frozen head's log-probabilities against a plain log-softmax in float64."""

import pytest
import torch

from modules.backbone.kernels import margins


def plain(states, weight, tokens, temperature):
    return (states @ weight.T / temperature).log_softmax(-1)[range(len(tokens)), tokens]


@pytest.fixture
def weight(monkeypatch):
    """Its rows go in chunks of 7, 7 and 1."""
    monkeypatch.setattr(margins, "CPU_LOGITS", 1)
    monkeypatch.setattr(margins, "MIN_ROWS", 7)
    torch.manual_seed(0)
    return torch.randn(15, 32, dtype=torch.float64)


@pytest.mark.parametrize("temperature", [1, 0.7, 0.001])
def test_values_and_two_derivatives_are_a_log_softmaxs(weight, temperature):
    states, scales = torch.randn(15, 32, dtype=torch.float64, requires_grad=True), torch.randn(15)

    def derivatives(log_probs):
        values = log_probs(states, weight, torch.arange(15), temperature)
        [once] = torch.autograd.grad((values * scales).sum(), states, retain_graph=True)
        [first] = torch.autograd.grad((values * scales).sum(), states, create_graph=True)
        return values, once, first, torch.autograd.grad(first.sin().sum(), states)

    torch.testing.assert_close(derivatives(margins.frozen_log_probs), derivatives(plain), rtol=1e-5, atol=1e-5)


def test_a_sure_tokens_gradient_keeps_its_digits_in_bf16(weight):
    weight, tokens = weight.bfloat16(), torch.arange(15)
    states = (0.5 * weight).requires_grad_()
    exact = plain(states.double(), weight.double(), tokens, 1)
    assert exact.median() > -1e-3
    with torch.autocast("cpu"):
        values = margins.frozen_log_probs(states, weight, tokens, 1)
    [found], [expected] = (torch.autograd.grad(each.sum(), states) for each in (values, exact))
    assert ((found - expected).norm(dim=1) < 0.1 * expected.norm(dim=1)).all()


def test_a_batch_may_have_no_targets(weight):
    states = torch.zeros(0, 32, dtype=torch.float64, requires_grad=True)
    margins.frozen_log_probs(states, weight, torch.arange(0), 1).sum().backward()
    assert states.grad.shape == (0, 32)


def test_a_large_flat_vocabulary_does_not_overflow_fp16():
    states, weight = torch.zeros(1, 2, dtype=torch.half, requires_grad=True), torch.full((150_000, 2), 0.5).half()
    weight[0] = 1
    margins.frozen_log_probs(states, weight, torch.tensor([0]), 1).sum().backward()
    assert states.grad[0].tolist() == pytest.approx([0.5, 0.5], abs=0.01)
