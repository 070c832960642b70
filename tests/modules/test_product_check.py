"""The curvature monitor's check of its own products, on kernels with and without a second derivative."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.autograd.function import once_differentiable

from callbacks.lightning_host import contract_loss
from datamodules import InputError
from datamodules.sft import SFTDataModule
from modules import SFT
from modules.curvature import CurvatureEstimator, verification
from modules.curvature.hessian import Hessian
from modules.curvature.objective import Objective
from modules.curvature.planning import plan_measurement
from modules.curvature.space import Space


def silu_slope(x):
    return x.sigmoid() * (1 + x * (1 - x.sigmoid()))


class Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return nn.functional.silu(x)

    @staticmethod
    def backward(ctx, grad):
        return grad * silu_slope(*ctx.saved_tensors)


class Opaque(Differentiable):
    """As a compiled kernel is: autograd sees nothing of its backward pass."""

    @staticmethod
    def backward(ctx, grad):
        return (grad * silu_slope(*ctx.saved_tensors)).detach()


class Once(Differentiable):
    backward = staticmethod(once_differentiable(Differentiable.backward))


class ConstantSlope(Differentiable):
    """Its products lack a term, and are still symmetric."""

    @staticmethod
    def backward(ctx, grad):
        return grad * silu_slope(*ctx.saved_tensors).detach()


def plan_with(kernel, tiny, **settings):
    torch.manual_seed(0)
    module = SFT(name=tiny(depth=2))
    module.configure_model()
    for block in module.backbone.taps.blocks:
        block.mlp.act_fn.forward = kernel.apply
    data = SFTDataModule(module.chat, builtin_sizes=(2, 2, 0))
    data.setup("fit")
    return plan_measurement(CurvatureEstimator(**settings), module, contract_loss, data.loss_batches(1, 1))


@pytest.mark.parametrize(
    ("kernel", "dtype", "evidence"),
    [
        (Opaque, "float32", "leaves no graph"),
        (Opaque, "bfloat16", "leaves no graph"),
        (Once, "float32", "leaves no graph"),
        (Once, "bfloat16", "leaves no graph"),
        (ConstantSlope, "float32", "off a difference of gradients"),
    ],
)
def test_a_kernel_without_a_second_derivative_is_caught_and_named(tiny, kernel, dtype, evidence):
    with pytest.raises(InputError, match=f"{evidence}.* {kernel.__name__}Backward has no second derivative"):
        plan_with(kernel, tiny, dtype=dtype)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_kernel_with_a_second_derivative_passes(tiny, dtype):
    memory, _ = plan_with(Differentiable, tiny, dtype=dtype)
    assert memory.graph > 0


def test_a_hook_that_detaches_a_gradient_is_caught_by_asymmetry(tiny):
    def hooked(x):
        x.register_hook(torch.Tensor.detach)
        return nn.functional.silu(x)

    with pytest.raises(InputError, match="asymmetric"):
        plan_with(SimpleNamespace(apply=hooked), tiny)


@pytest.mark.parametrize("seed", range(8))
def test_relus_kinks_are_not_taken_for_a_fault(seed):
    torch.manual_seed(seed)
    network = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1))
    inputs = torch.randn(4 ** (seed % 4 + 2), 8)
    memory, _ = plan_measurement(
        CurvatureEstimator(), network, lambda net, x: Differentiable.apply(net(x)).square().mean(), [inputs]
    )
    assert memory.graph > 0


def test_a_fused_loss_that_gives_products_of_zero_is_caught():
    torch.manual_seed(0)
    with pytest.raises(InputError, match="leaves no graph"):
        plan_measurement(
            CurvatureEstimator(), nn.Linear(8, 1), lambda net, x: Opaque.apply(net(x)).mean(), [torch.randn(16, 8)]
        )


def test_the_check_s_own_rounding_does_not_grow_with_the_model(monkeypatch):
    """A float32 norm is 0.04% short at this size, and at 135M weights by more than the real tolerance."""
    monkeypatch.setattr(verification, "ASYMMETRY_TOLERANCE", 1e-5)
    module = nn.Linear(10**7, 1, bias=False)
    hessian = Hessian(
        Objective(
            module,
            lambda module, _: module.weight.square().sum(),
            [module.weight],
            Space([module.weight.shape]),
            [torch.zeros(1)],
        )
    )
    verification.verify_products(hessian)
    assert hessian.products == 2
