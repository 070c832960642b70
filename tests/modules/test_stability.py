"""The edge of stability, the critical learning rate and the noise scale, against dense answers in float64."""

import copy
import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector

from datamodules import InputError
from modules.curvature import lazy, measure_curvature
from modules.loss import Loss
from modules.training.muon import FloatMuon
from tests.dense import dense_critical_lr, dense_eigenvalues, dense_hessian


class SignDescent(torch.optim.Optimizer):
    """An optimiser of a user's own, whose step depends on all the weights and on an attribute."""

    def __init__(self, weights, lr):
        super().__init__(weights, {"lr": lr})
        self.steps = [0]

    @torch.no_grad()
    def step(self):
        self.steps[0] += 1
        size = sum(weight.grad.norm() for group in self.param_groups for weight in group["params"]) / self.steps[0]
        for group in self.param_groups:
            for weight in group["params"]:
                weight -= group["lr"] * size * weight.grad.sign()

    def __getstate__(self):
        return super().__getstate__() | {"steps": self.steps}


OPTIMIZERS = {
    "sgd": partial(torch.optim.SGD, lr=0.05, weight_decay=0.3),
    "momentum": partial(torch.optim.SGD, lr=0.02, momentum=0.9, dampening=0.2),
    "nesterov": partial(torch.optim.SGD, lr=0.02, momentum=0.8, nesterov=True),
    "adam": partial(torch.optim.Adam, lr=0.01, betas=(0.8, 0.9), amsgrad=True, weight_decay=0.1),
    "adamw": partial(torch.optim.AdamW, lr=0.01, weight_decay=2.0, fused=True),
    "muon": partial(FloatMuon, lr=0.01),
    "own": partial(SignDescent, lr=0.01),
}


def loss(network, batch):
    inputs, targets = (part.to(network[0].weight.dtype) for part in batch)
    return (network(inputs) - targets).square().mean()


def rows(count, seed, factor=1.0):
    inputs = torch.randn(count, 3, generator=torch.Generator().manual_seed(seed))
    return inputs, factor * inputs[:, :2].sin()


def split(batch, sizes):
    return list(zip(*(part.split(sizes) for part in batch), strict=True))


def trained(name, steps=3):
    """The second group has a third of the first one's rate."""
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(3, 4, bias=False), nn.Tanh(), nn.Linear(4, 2, bias=False))
    optimizer = OPTIMIZERS[name]([{"params": [network[0].weight]}, {"params": [network[2].weight]}])
    optimizer.param_groups[1]["lr"] /= 3
    for step in range(steps):
        optimizer.zero_grad()
        loss(network, rows(16, step)).backward()
        optimizer.step()
    return network, optimizer


@pytest.mark.parametrize("name", ["adam", "adamw"])
def test_the_preconditioned_eigenvalue_is_that_of_the_dense_matrix(name):
    network, optimizer = trained(name)
    found = measure_curvature(network, loss, split(rows(12, 9), [5, 7]), optimizer)
    group = optimizer.param_groups[0]
    key = "max_exp_avg_sq" if group["amsgrad"] else "exp_avg_sq"
    moments = torch.cat([optimizer.state[weight][key].flatten() for weight in network.parameters()]).double()
    gradient = parameters_to_vector(torch.autograd.grad(loss(network, rows(12, 9)), network.parameters()))
    beta = group["betas"][1]
    denominators = (moments / (1 - beta**3)).maximum((1 - beta) * gradient**2).sqrt() + 1e-8
    rates = torch.tensor([1] * 12 + [1 / 3] * 8)
    hessian = dense_hessian(network, lambda own: loss(own, rows(12, 9))) + torch.eye(20) * 0.1 * (name == "adam")
    expected = torch.linalg.eigvals((rates / denominators)[:, None] * hessian).real.max()
    assert found["curvature/preconditioned/lambda_max"] == pytest.approx(
        float(expected), rel=0.01 if name == "adamw" else 1e-4
    )


@pytest.mark.parametrize("name", ["sgd", "momentum", "nesterov", "adam", "adamw"])
@pytest.mark.parametrize("edge", [0.97, 1.03])
def test_a_quadratic_diverges_just_past_an_edge_of_1(name, edge):
    """Adam's denominator is held still, as the theory has it."""
    network = nn.Sequential(nn.Linear(3, 2, bias=False)).double()
    batch = (rows(8, 0)[0], torch.zeros(8, 2))
    optimizer = OPTIMIZERS[name](network.parameters())
    group = optimizer.param_groups[0]
    loss(network, batch).backward()
    optimizer.step()
    state = optimizer.state[network[0].weight]
    if "betas" in group:
        group["betas"] = (group["betas"][0], 1 - 1e-12)
        group["weight_decay"] = min(group["weight_decay"], 0.1 if name == "adam" else 0.004)
        state["step"].fill_(1e15)
        for key in state.keys() & {"exp_avg_sq", "max_exp_avg_sq"}:
            state[key].copy_(torch.arange(1e6, 7e6, 1e6).view(2, 3) ** 0.1)
    for _ in range(30 if name == "adamw" else 1):  # its threshold depends on the rate
        group["lr"] *= (edge / measure_curvature(network, loss, [batch], optimizer)["curvature/edge"]) ** (
            0.3 if name == "adamw" else 1
        )
    losses = []
    for _ in range(300):
        optimizer.zero_grad()
        (value := loss(network, batch)).backward()
        losses.append(value.item())
        optimizer.step()
    assert losses[-1] < losses[0] if edge < 1 else max(losses) > 1e6 * losses[0]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_critical_rate_is_where_a_real_step_first_raises_the_loss_and_the_optimiser_is_untouched(name):
    network, optimizer = trained(name)
    torch.optim.lr_scheduler.ConstantLR(optimizer, 1.0)  # it wraps the optimiser's step
    before = copy.deepcopy((network.state_dict(), optimizer.state_dict()["state"], getattr(optimizer, "steps", 0)))
    batch, other = rows(12, 9), rows(6, 10, factor=0.5)
    found = measure_curvature(network, loss, split(batch, [5, 7]), optimizer, reference=[other], max_grad_norm=0.2)
    after = network.state_dict(), optimizer.state_dict()["state"], getattr(optimizer, "steps", 0)
    torch.testing.assert_close(after, before, rtol=0, atol=0)

    on_batch = partial(loss, batch=batch)
    for prefix, scored in (("", batch), ("reference/", other)):
        expected = dense_critical_lr(network, optimizer, on_batch, partial(loss, batch=scored), 0.2)
        assert found[f"curvature/{prefix}critical_lr"] == pytest.approx(expected, rel=0.01)
    assert found["curvature/critical_sharpness"] == pytest.approx(2 / found["curvature/critical_lr"])
    assert ("curvature/edge" in found) == (name not in ("muon", "own"))


@pytest.mark.parametrize("offset", [0, 3, 6.3, 12.6, 50])
def test_the_critical_rate_is_the_first_crossing_of_a_loss_with_ridges(offset):
    wave = nn.ParameterList([torch.tensor(0.1, dtype=torch.float64)])
    optimizer = torch.optim.SGD(wave.parameters(), lr=0.1)
    passes = []

    def height(module, _):
        passes.append(not torch.is_grad_enabled())
        return 1 - module[0].cos() + offset

    found = measure_curvature(wave, height, [torch.zeros(1)], optimizer, top=0)
    assert found["curvature/critical_lr"] == pytest.approx(0.2 / math.sin(0.1), rel=0.01)  # the step from 0.1 to -0.1
    assert sum(passes) <= 9


def test_a_loop_may_measure_under_autocast_and_inference_mode():
    network, optimizer = trained("adamw")
    network.float()
    batches = [rows(12, 9)]
    expected = measure_curvature(network, loss, batches, optimizer)
    with torch.autocast("cpu"), torch.inference_mode():
        assert measure_curvature(network, loss, batches, optimizer) == expected


def test_mistakes_in_a_loop_are_named():
    network, optimizer = trained("sgd")
    with pytest.raises(InputError, match="none of the measured weights"):
        measure_curvature(copy.deepcopy(network), loss, [rows(12, 9)], optimizer)
    with pytest.raises(InputError, match="takes the module and a batch"):
        measure_curvature(network, nn.MSELoss(), [rows(12, 9)])
    with pytest.raises(InputError, match="nothing to train on"):
        measure_curvature(network, lambda *call: Loss(loss(*call), 0), [rows(12, 9)])
    with pytest.warns(UserWarning, match="has not converged"):
        measure_curvature(network, loss, [rows(12, 9)], max_products=3)


def test_an_update_that_harms_the_reference_at_any_rate_has_a_critical_rate_of_0():
    network, optimizer = trained("sgd")
    found = measure_curvature(network, loss, [rows(12, 9, 3)], optimizer, reference=[rows(12, 9, -3)], top=0)
    assert found["curvature/reference/critical_lr"] == 0
    assert "curvature/reference/critical_sharpness" not in found


def test_without_eigenvalues_no_second_derivative_is_taken():
    class Once(torch.autograd.Function):
        forward = staticmethod(lambda ctx, inputs: inputs.clone())
        backward = staticmethod(torch.autograd.function.once_differentiable(lambda ctx, gradient: gradient))

    network, optimizer = trained("adamw")
    found = measure_curvature(network, lambda *call: Once.apply(loss(*call)), [rows(12, 9)], optimizer, top=0)
    expected = dense_critical_lr(network, optimizer, *[partial(loss, batch=rows(12, 9))] * 2)
    assert found["curvature/critical_lr"] == pytest.approx(expected, rel=0.01)
    assert "curvature/lambda_max" not in found


def test_an_optimiser_that_needs_a_closure_costs_only_the_critical_rate():
    network, _ = trained("sgd")
    with pytest.warns(UserWarning, match="no critical learning rate"):
        found = measure_curvature(network, loss, [rows(12, 9)], torch.optim.LBFGS(network.parameters()))
    assert "curvature/lambda_max" in found


def test_the_noise_scale_is_that_of_the_examples_own_gradients():
    network, _ = trained("sgd", steps=0)
    batch = rows(40, 9)
    gradients = torch.stack(
        [parameters_to_vector(torch.autograd.grad(loss(network, row), network.parameters())) for row in split(batch, 1)]
    ).double()
    noise = gradients.var(0).sum()
    expected = noise / (gradients.mean(0).square().sum() - noise / 40)
    assert measure_curvature(network, loss, split(batch, 1), top=0)["curvature/noise_scale"] == pytest.approx(
        float(expected), rel=1e-4
    )


def test_the_noise_scale_of_unequal_batches_is_that_of_the_population():
    """A mean's gradient has the variance of the rows, 50 times 4, over a squared length of 50."""
    generator = torch.Generator().manual_seed(0)
    batches = [1 + 2 * torch.randn(size, 50, generator=generator) for size in [2, 30] * 20]
    found = measure_curvature(nn.Linear(50, 1, bias=False), lambda layer, batch: layer(batch).mean(), batches, top=0)
    assert found["curvature/noise_scale"] == pytest.approx(4, rel=0.1)


def test_each_block_has_its_share_its_own_eigenvalue_and_its_trace():
    network, _ = trained("sgd")
    batch = rows(12, 9)
    found = measure_curvature(network, loss, [batch], block_eigenvalues=True, trace_samples=300)
    hessian = dense_hessian(network, lambda own: loss(own, batch))
    top = torch.linalg.eigh(hessian).eigenvectors[:, -1]
    for number, part in ((0, slice(12)), (2, slice(12, 20))):
        block = hessian[part, part]
        assert found[f"curvature/block_{number}/share"] == pytest.approx(top[part].square().sum().item(), abs=2e-3)
        assert found[f"curvature/block_{number}/lambda_max"] == pytest.approx(
            torch.linalg.eigvalsh(block)[-1].item(), 1e-3
        )
        assert found[f"curvature/block_{number}/trace"] == pytest.approx(block.trace().item(), rel=0.15)


def test_frozen_narrow_matrices_are_widened_in_blocks_and_never_kept(monkeypatch):
    monkeypatch.setattr(lazy, "WIDENED_AT_ONCE", 50)
    torch.manual_seed(0)
    layers = [nn.Linear(3, 2), nn.Linear(2, 37, bias=False), nn.Tanh(), nn.Linear(37, 11, bias=False), nn.Tanh()]
    network = nn.Sequential(*layers, nn.Linear(11, 2)).bfloat16().requires_grad_(False)
    network[0].requires_grad_()
    batch = tuple(part.bfloat16() for part in rows(12, 9))
    kept = []

    def note(tensor):
        kept.append((type(tensor), tensor.numel()))
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        found = measure_curvature(network, loss, [batch])
    expected = dense_eigenvalues(network, lambda own: loss(own, batch))[0]
    assert found["curvature/lambda_max"] == pytest.approx(float(expected), rel=1e-4)
    assert {kind for kind, size in kept if size == 37 * 11} == {lazy.LazyWeight}


def test_a_token_that_training_has_not_met_does_not_decide_the_edge():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9))
    optimizer = torch.optim.Adam(network.parameters(), 1e-3)

    def repeat(model, ids):
        return nn.functional.cross_entropy(model(ids), ids)

    for _ in range(20):
        optimizer.zero_grad()
        repeat(network, torch.arange(8)).backward()
        optimizer.step()
    met, unmet = (measure_curvature(network, repeat, [torch.arange(count)], optimizer) for count in (8, 9))
    assert unmet["curvature/edge"] < 50 * met["curvature/edge"] < 1


@pytest.mark.parametrize("name", ["sgd", "adamw"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 0.01), ("bfloat16", 0.1)])
def test_the_critical_rate_does_not_depend_on_the_present_rate(name, dtype, tolerance):
    network, optimizer = trained(name)
    expected = dense_critical_lr(network, optimizer, *[partial(loss, batch=rows(12, 9))] * 2)
    for group in optimizer.param_groups:
        group["lr"] *= 1e-7
    found = measure_curvature(network, loss, [rows(12, 9)], optimizer, top=0, dtype=dtype)
    assert found["curvature/critical_lr"] == pytest.approx(expected, rel=tolerance)
