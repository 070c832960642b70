"""The kernels that depend on the CPU's make, and the KV cache with room, against PyTorch's and transformers' own."""

import itertools

import pytest
import torch
from transformers import AutoModelForCausalLM

from datamodules.batching import Packer
from datamodules.sft import SFTDataModule
from datamodules.text.batches import pack_prompts
from modules.backbone import Backbone, ModelSource, generate
from modules.backbone.generation import Branches
from modules.backbone.kernels.products import linear
from modules.sft import SFT

needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="PyTorch has no oneDNN here")


@pytest.fixture
def on_onednn(monkeypatch):
    for module in ("products", "thin"):
        monkeypatch.setattr(f"modules.backbone.kernels.{module}.mkl_is_slow", lambda: True)
    monkeypatch.setattr("modules.backbone.kernels.products.MIN_MULTIPLICATIONS", 1)


def onednn_calls(profile):
    return sum(event.count for event in profile.key_averages() if event.key == "mkldnn::_linear_pointwise")


@needs_onednn
def test_onednn_gives_the_plain_loss_gradient_and_second_derivative(tiny, on_onednn, monkeypatch):
    name = tiny("qwen2", 2)  # which has biases

    def derivatives(switch):
        monkeypatch.setenv("GLASSFIT_FAST_PATHS", switch)
        torch.manual_seed(0)
        module = SFT(name=name)
        module.configure_model()
        module.backbone.model.set_attn_implementation("eager")
        weights = [weight for weight in module.parameters() if weight.requires_grad]
        for weight in weights:
            weight.data.normal_(std=0.05)
        data = SFTDataModule(module.chat, builtin_sizes=(2, 2, 1))
        data.setup("fit")
        with torch.profiler.profile() as profile:
            loss = module.loss(data.loss_batches(1, 2)[0]).mean
            gradients = torch.autograd.grad(loss, weights, retain_graph=True)
            with_graph = torch.autograd.grad(loss, weights, create_graph=True)
            products = torch.autograd.grad(sum(gradient.sum() for gradient in with_graph), weights)
        return (loss, gradients, products), onednn_calls(profile)

    fast, fast_calls = derivatives("1")
    plain, plain_calls = derivatives("0")
    assert (fast_calls > 0, plain_calls) == (True, 0)
    torch.testing.assert_close(fast, plain, atol=1e-4, rtol=1e-3)


@needs_onednn
@pytest.mark.parametrize("layout", ["tree", "flat"])
def test_replies_that_outgrow_the_caches_room_are_transformers_own(tiny, on_onednn, monkeypatch, layout):
    monkeypatch.setattr("modules.backbone.kernels.roomy_cache.SPARE_STEPS", 2)
    prompts = [[10, 11, 12 + n] for n in range(6)]
    batch = pack_prompts(Packer(layout), [(prompt, 12 - n) for n, prompt in enumerate(prompts)])
    with torch.profiler.profile() as profile:
        replies = generate(Backbone.of(ModelSource(tiny()), torch.float32), batch.rows, batch.tips, batch.limits, ())
    model = AutoModelForCausalLM.from_pretrained(tiny())
    expected = model.generate(torch.tensor(prompts), max_new_tokens=12, do_sample=False, eos_token_id=None)
    assert replies == [reply[3 : 15 - n] for n, reply in enumerate(expected.tolist())]
    assert onednn_calls(profile)


@torch.no_grad()
def test_a_step_adds_to_the_cache_in_place_and_a_fork_has_its_own(tiny):
    batch = pack_prompts(Packer(), [([10, 11, 12], 9)])
    backbone = Backbone.of(ModelSource(tiny()), torch.float32)
    _, branches = Branches.open(backbone, batch.rows, batch.tips)[1].step(torch.tensor([13]))
    address = branches.cache.layers[0].keys.data_ptr()
    fork = branches.fork()
    _, branches = branches.step(torch.tensor([14]))
    fork.step(torch.tensor([15]))
    logits, branches = branches.step(torch.tensor([16]))
    assert branches.cache.layers[0].keys.data_ptr() == address
    torch.testing.assert_close(logits, backbone.model(torch.tensor([[10, 11, 12, 13, 14, 16]])).logits[:, -1])


@needs_onednn
@torch.no_grad()
def test_a_product_is_pytorchs_whatever_the_strides(on_onednn):
    inputs, weight, bias = torch.randn(6, 8), torch.randn(8, 16), torch.randn(16)
    weights = [weight[:, :8], weight[:, :8].contiguous().T]
    for operands in itertools.product([inputs, inputs.T.contiguous().T], weights, [bias[::2], bias[:1].expand(8)]):
        torch.testing.assert_close(linear(*operands), torch.nn.functional.linear(*operands))
