"""The lean LoRA layer against PEFT's own."""

from copy import deepcopy

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import nn
from transformers.pytorch_utils import Conv1D

from modules.backbone.lora import prepare_adapter_layers


def derivatives(model, autocast):
    x = torch.randn(2, 5, 8, generator=torch.Generator().manual_seed(0), requires_grad=True)
    leaves = [x, *(weight for weight in model.parameters() if weight.requires_grad)]
    with torch.autocast("cpu", enabled=autocast):
        y = model(x)
    once = torch.autograd.grad(loss := y.float().sin().sum(), leaves, retain_graph=True)
    first = torch.autograd.grad(loss, leaves, create_graph=True)
    return [y, *once, *first, *torch.autograd.grad(sum(each.square().sum() for each in first), leaves)]


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(
    ("kind", "training", "fused"), [(nn.Linear, True, True), (nn.Linear, False, False), (Conv1D, True, False)]
)
def test_outputs_and_two_derivatives_are_pefts(kind, training, fused, autocast):
    torch.manual_seed(0)
    config = LoraConfig(r=3, lora_alpha=5, target_modules=["0"], init_lora_weights=False, fan_in_fan_out=kind is Conv1D)
    plain = inject_adapter_in_model(config, nn.Sequential(kind(8, 8))).train(training)
    plain[0].base_layer.to(torch.bfloat16 if autocast else torch.float32)
    [lean] = prepare_adapter_layers(deepcopy(plain))
    with torch.autocast("cpu", enabled=autocast), torch.profiler.profile() as profile:
        lean(torch.ones(1, 8))
    assert any(each.name == "_FusedLoRA" for each in profile.events()) == fused
    for found, expected in zip(derivatives(lean, autocast), derivatives(plain, autocast), strict=True):
        assert (found - expected).norm() < (0.03 if autocast else 1e-5) * expected.norm()
