"""What is meant for a GPU, as far as a CPU can show it."""

import copy
from functools import cache, partial

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention
from transformers import AutoModelForSequenceClassification

from datamodules import InputError
from datamodules.batching import Packer, find_targets
from datamodules.ppo import Prompt
from datamodules.sft import SFTDataModule
from datamodules.text import Conversation
from modules import SFT, memory_limits
from modules.backbone import Backbone, LoRA, ModelSource, generate
from modules.backbone.head import read_out
from modules.backbone.kernels import compiled, flex, norm
from modules.memory_limits import total_bytes
from modules.rl.opening import open_reward
from random_models import make_tokenizer

SEQUENCES = [[*range(10, 110), *range(start, start + 90)] for start in (200, 300, 400)] + [list(range(500, 590))]
pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")


@pytest.fixture
def flex_calls(monkeypatch):
    """Lets FlexAttention take small rows on a CPU, uncompiled. Gives the widths of the rows that it has run."""
    widths = []

    def kernel(query, *inputs, **options):
        widths.append(query.shape[2])
        return flex_attention(query, *inputs, **options)

    for name, value in {"DEVICE_TYPE": "cpu", "LEAST_WIDTH": 200, "LEAST_HEAD_DIM": 8}.items():
        monkeypatch.setattr(flex, name, value)
    monkeypatch.setattr(flex, "compiled_kernel", lambda: kernel)
    return widths


@torch.no_grad()
def tree_logits(name, sequences=SEQUENCES, **settings):
    module = SFT(name=name, **settings)
    module.configure_model()
    rows, slots = Packer("tree", 300).pack(sequences)
    return module.backbone.logits(rows, torch.tensor([slot for path in slots for slot in path]))


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text"])
def test_flex_attention_runs_only_if_asked_for_and_gives_sdpas_logits(tiny, flex_calls, architecture):
    expected = tree_logits(tiny(architecture))
    assert not flex_calls
    found = tree_logits(tiny(architecture), flex_attention=True)
    assert len(flex_calls) == 4  # once in each block
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_flex_attention_leaves_narrow_rows_and_second_derivatives_to_sdpa(tiny, flex_calls):
    tree_logits(tiny(), [sequence[:110] for sequence in SEQUENCES[:2]], flex_attention=True)
    with sdpa_kernel(SDPBackend.MATH):
        tree_logits(tiny(), flex_attention=True)
    assert not flex_calls


def test_flex_attention_is_refused_for_a_model_that_takes_no_trees(tiny):
    with pytest.raises(InputError, match=r"bloom model cannot run on FlexAttention"):
        SFT(name=tiny("bloom"), flex_attention=True).configure_model()


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5_text"])
def test_cudnn_attention_is_off_in_training_in_recomputation_and_in_generation(tiny, monkeypatch, architecture):
    attend, allowed = nn.functional.scaled_dot_product_attention, []

    def watched(*inputs, **options):
        allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(*inputs, **options)

    monkeypatch.setattr(nn.functional, "scaled_dot_product_attention", watched)
    torch.backends.cuda.enable_cudnn_sdp(True)
    backbone = Backbone(ModelSource(tiny(architecture)).load_base(torch.float32), LoRA(3), gradient_checkpointing=True)
    rows, _ = Packer("flat").pack([range(10, 20)])
    last = torch.tensor([9])
    logits, in_forward = backbone.logits(rows, last), len(allowed)
    logits.sum().backward()
    in_training = len(allowed)
    generate(backbone, rows, last, [2], ())
    assert 0 < in_forward < in_training < len(allowed)
    assert not any(allowed)


def test_a_bf16_head_gives_unrounded_rewards():
    torch.manual_seed(0)
    head, states = nn.Linear(32, 1).bfloat16(), torch.randn(50, 32).bfloat16()
    expected = copy.deepcopy(head).double()(states.double())[:, 0]
    torch.testing.assert_close(read_out(head, states), expected.float(), rtol=0, atol=1e-6)


def test_a_classifier_in_bf16_gives_ppo_unrounded_rewards(tiny, tmp_path):
    AutoModelForSequenceClassification.from_pretrained(tiny(), num_labels=1).save_pretrained(tmp_path)
    make_tokenizer(None).save_pretrained(tmp_path)
    reward = open_reward(str(tmp_path), None, "reply", False)
    reward.load(torch.device("cpu"), torch.bfloat16)
    prompt = Prompt(0, Conversation("row 1", [{"role": "user", "content": "Hi"}], ()), {}, [1], 5)
    rewards = torch.tensor(reward([prompt] * 3, ["rope", "the salt", "Bob needs water"]))
    assert (rewards != rewards.bfloat16().float()).all()


@torch.no_grad()
def test_logits_under_a_device_map_are_those_without_one(tiny, tmp_path):
    source, (rows, _) = ModelSource(tiny()), Packer().pack([range(10, 30)])
    offloading = {"device_map": {"model": "cpu", "lm_head": "disk"}, "offload_folder": tmp_path}
    plain, mapped = (Backbone.of(source, torch.bfloat16, **options) for options in ({}, offloading))
    assert hasattr(mapped.model.lm_head, "_hf_hook")
    found = mapped.logits(rows, torch.arange(20))
    assert found.dtype == torch.float32
    assert found.equal(plain.logits(rows, torch.arange(20)))


@pytest.mark.parametrize(
    ("membership", "limits"),
    [
        ("0::/slurm/job_7/step_0/task_0", {"slurm/job_7/memory.max": 8000, "slurm/job_7/step_0/memory.max": "max"}),
        ("0::/slurm/job_7", {"slurm/job_7/memory.max": 9000, "memory.max": 8000}),
        ("5:cpu:/\n4:memory:/slurm/job_7/step_0", {"memory/slurm/job_7/memory.limit_in_bytes": 8000}),
        ("0::/", {"memory.max": 8000, "slurm/job_8/memory.max": 10}),
    ],
)
def test_host_memory_is_the_least_limit_of_all_enclosing_cgroups(tmp_path, monkeypatch, membership, limits):
    for name, text in {"membership": membership, **limits}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(memory_limits, "CGROUPS", tmp_path)
    monkeypatch.setattr(memory_limits, "MEMBERSHIP", tmp_path / "membership")
    assert total_bytes(torch.device("cpu"), ranks_on_node=2) == 4000


@pytest.mark.parametrize("adapter", [LoRA(3), None])
def test_a_chunked_loss_and_its_gradient_read_nothing_back_from_the_device(tiny, monkeypatch, adapter):
    """A meta tensor has no values, so any read raises."""
    monkeypatch.setattr("modules.backbone.kernels.chunks.GPU_LOGITS", 600 * 32)
    monkeypatch.setattr("torch.is_autocast_enabled", lambda *_: False)  # it does not know that device
    backbone = Backbone(ModelSource(tiny()).load_base(torch.float32), adapter).to("meta")
    rows, slots = Packer().pack(SEQUENCES)
    targets = find_targets(SEQUENCES, [torch.arange(1, 80).numpy()] * 4, slots)
    for batch in (rows, targets):
        vars(batch).update({name: x.to("meta") for name, x in vars(batch).items() if torch.is_tensor(x)})
    totals = targets.totals(backbone.log_probs(rows, targets))
    totals.sum().backward()
    assert totals.shape == (4,)


def loss_and_gradient(module):
    data = SFTDataModule(module.chat, builtin_sizes=(2, 2, 1), max_row_tokens=64, layout="flat")
    data.setup("fit")
    loss = module.loss(data.loss_batches(1, 2)[0]).mean
    return loss, torch.autograd.grad(loss, [weight for weight in module.parameters() if weight.requires_grad])


@pytest.mark.parametrize("architecture", ["llama", "mistral", "qwen2", "qwen3"])
def test_the_fused_norm_gives_transformers_own_gradient(tiny, monkeypatch, architecture):
    module = SFT(name=tiny(architecture, 2), tuning="full")
    module.configure_model()
    norms = [layer for layer in module.modules() if "Norm" in type(layer).__name__]
    assert {type(layer) for layer in norms} == {norm.FusedRMSNorm}
    for layer in norms:
        torch.nn.init.normal_(layer.weight)
    expected = loss_and_gradient(module)
    monkeypatch.setattr(norm, "DEVICE_TYPE", "cpu")
    torch.testing.assert_close(loss_and_gradient(module), expected, atol=1e-5, rtol=1e-4)


def test_compiled_blocks_share_one_graph_and_see_a_tap_that_is_added_later(tiny, monkeypatch):
    graphs = []
    compile_with = partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    monkeypatch.setattr(torch, "compile", partial(compile_with, fullgraph=True))
    monkeypatch.setattr(compiled, "_compiled_call", cache(compiled._compiled_call.__wrapped__))
    module = SFT(name=tiny(), compile=True, gradient_checkpointing=True)
    module.configure_model()
    loss_and_gradient(module)
    assert 0 < len(graphs) <= 2  # the first block's input needs no gradient
    with module.backbone.taps.edit(1, lambda states: 2 * states + 1):
        found = loss_and_gradient(module)
        module.backbone.compiles = False
        torch.testing.assert_close(found, loss_and_gradient(module))
