"""One contract for every family, against plain transformers and PEFT. docs/models.md has its table."""

import warnings

import numpy as np
import pytest
import torch
from peft import AutoPeftModelForCausalLM, PeftModel
from safetensors.torch import load_file
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import cross_entropy

from datamodules.batching import Packer, find_targets
from datamodules.text.batches import TextBatch, pack_prompts
from modules.backbone import ModelSource, generate
from modules.backbone.saving import merge_export
from modules.curvature.hessian import Hessian
from modules.curvature.objective import Objective
from modules.curvature.plain_autograd import twice_differentiable
from modules.curvature.space import Space
from modules.reward.module import RewardModel
from modules.sft import SFT
from tests.families import FAMILIES, published_class, randomise_adapter, save_family
from tests.policies import SupervisedPolicy

PREFIX = [0, 17, 250, 31, 99, 402, 8]  # longer than any sliding window here
TEXTS = [[*PREFIX, 45, 120, 7, 300], [*PREFIX, 45, 9], [0, 80, 81, 82, 83]]
CLOSE = {"rtol": 1e-3, "atol": 1e-4}


def pack(module):
    rows, slots = Packer.for_model(module.chat.takes_trees).pack([text[:-1] for text in TEXTS])
    trained = [np.arange(1, len(text)) for text in TEXTS]
    return TextBatch(rows, find_targets(TEXTS, trained, slots))


def load_plain(family, folder, adapter=None):
    """The published class, with eager attention, and any adapter under plain PEFT, which must find every key."""
    model = published_class(family).from_pretrained(folder, attn_implementation="eager")
    if adapter:
        model = PeftModel.from_pretrained(model, adapter, is_trainable=True, strict_adapter_check="error")
    return model.eval()


def plain_log_probs(model):
    """Each text by itself."""
    found = []
    for ids in map(torch.tensor, TEXTS):
        found.append(-cross_entropy(model(input_ids=ids[None]).logits[0, :-1], ids[1:], reduction="none"))
    return torch.cat(found)


def by_text_name(model):
    named = [(name.replace("language_model.", ""), weight) for name, weight in model.named_parameters()]
    return {name: weight for name, weight in named if weight.requires_grad}


def assert_same_loss_and_gradients(module, plain):
    module.zero_grad()
    plain.zero_grad()
    loss, expected = module.loss(pack(module)).mean, -plain_log_probs(plain).mean()
    torch.testing.assert_close(loss, expected, **CLOSE)
    loss.backward()
    expected.backward()
    gradients = {name: weight.grad for name, weight in by_text_name(module.backbone.network).items()}
    assert all(gradient is not None for gradient in gradients.values())  # or DDP would stop
    reached = {name: weight.grad for name, weight in by_text_name(plain).items() if weight.grad is not None}
    torch.testing.assert_close(gradients, reached, **CLOSE)


@pytest.fixture(scope="module", params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def base(family, tmp_path_factory):
    return save_family(tmp_path_factory.mktemp(family), family)


@pytest.fixture(scope="module")
def tuned(base):
    module = SFT(name=base, lora_rank=2, lora_alpha=4)
    module.configure_model()
    randomise_adapter(module)
    return module.eval()


@pytest.fixture(scope="module")
def export(tuned, tmp_path_factory):
    tuned.export(folder := tmp_path_factory.mktemp("export"))
    return str(folder)


@pytest.fixture(scope="module")
def plain(family, base, export):
    return load_plain(family, base, export)


def test_lora_has_the_loss_and_gradients_of_its_export_under_plain_peft(family, base, tuned, plain):
    assert_same_loss_and_gradients(tuned, plain)
    assert not torch.allclose(plain_log_probs(plain), plain_log_probs(load_plain(family, base)), atol=1e-2)


def test_every_matrix_of_the_blocks_is_adapted_but_the_router(base, tuned):
    blocks = SFT(name=base, tuning="full")
    blocks.configure_model()
    matrices = [name for name, weight in blocks.backbone.taps.blocks.named_parameters() if weight.dim() > 1]
    others = ("conv1d.weight", "conv.conv.weight", ".gate.weight", "router.weight", "_bias")
    maps = [name for name in matrices if not name.endswith(others)]
    assert sum("lora_A" in name for name, _ in tuned.named_parameters()) == len(maps) >= 20


def test_the_export_also_loads_as_a_causal_lm_and_merges(family, export, plain, tmp_path):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*adapter keys")
        automatic = AutoPeftModelForCausalLM.from_pretrained(export)
    torch.testing.assert_close(plain_log_probs(automatic), plain_log_probs(plain), **CLOSE)
    merge_export(ModelSource(export), tmp_path, torch.float32)
    torch.testing.assert_close(plain_log_probs(load_plain(family, tmp_path)), plain_log_probs(plain), **CLOSE)


def test_full_tuning_has_the_loss_and_gradients_of_its_export_under_plain_transformers(family, base, tmp_path):
    module = SFT(name=base, tuning="full", gradient_checkpointing=True)
    module.configure_model()
    randomise_adapter(module)
    module.export(tmp_path)
    assert load_file(tmp_path / "model.safetensors").keys() == load_file(f"{base}/model.safetensors").keys()
    assert_same_loss_and_gradients(module.eval(), load_plain(family, tmp_path))


def test_the_export_carries_into_a_reward_model_and_that_into_its_own_export(export, plain, tmp_path):
    ids, states = torch.tensor(TEXTS[:1]), []
    with plain.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: states.append(inputs[0][0, -1])):
        plain(input_ids=ids)
    rows, slots = Packer("flat").pack(TEXTS[:1])
    for name in (export, tmp_path):
        module = RewardModel(name=str(name))
        module.configure_model()
        found = module.eval().backbone.final_states(rows, torch.tensor(slots[0][-1:]))
        torch.testing.assert_close(found[0], states[0], **CLOSE)
        if name == export:
            module.export(tmp_path)


def test_the_export_carries_into_ppo_whose_reference_stays_where_it_began(export, plain):
    policy = SupervisedPolicy(name=export)
    policy.configure_model()
    batch, expected = pack(policy), plain_log_probs(plain)
    torch.testing.assert_close(policy(batch)[0], expected, **CLOSE)
    randomise_adapter(policy)
    assert not torch.allclose(policy(batch)[0], expected, atol=1e-2)
    reference, as_reference = policy.as_reference()
    prompts = pack_prompts(Packer.for_model(policy.chat.takes_trees), [(text, 3) for text in TEXTS])
    with as_reference:
        torch.testing.assert_close(reference.log_probs(batch.rows, batch.targets), expected, **CLOSE)
        replies = generate(reference, prompts.rows, prompts.tips, prompts.limits, ())
    for text, reply in zip(TEXTS, replies, strict=True):
        assert reply == plain(input_ids=torch.tensor([text + reply])).logits[0, -4:-1].argmax(-1).tolist()


def test_the_curvature_product_is_that_of_the_dense_hessian(family, base, export, tuned):
    """In three matrices of one block, against rows of the Hessian that plain PEFT gives in float64."""
    plain = published_class(family).from_pretrained(base, attn_implementation="eager", experts_implementation="eager")
    plain = PeftModel.from_pretrained(plain, export, is_trainable=True).double().eval()
    names = [name for name in by_text_name(plain) if ".2." in name]
    names = [names[0], names[len(names) // 2], names[-1]]
    weights = [by_text_name(plain)[name] for name in names]
    with sdpa_kernel(SDPBackend.MATH):
        gradients = torch.autograd.grad(-plain_log_probs(plain).mean(), weights, create_graph=True)
    rows = [torch.autograd.grad(gradient.flatten()[-1], weights, retain_graph=True) for gradient in gradients]
    rows = torch.stack([torch.cat([part.flatten() for part in row]) for row in rows])

    own = [by_text_name(tuned.backbone.network)[name] for name in names]
    mixture = torch.tensor([1.0, -2.0, 0.5])
    vector = torch.zeros(rows.shape[1])
    vector[torch.tensor([weight.numel() for weight in own]).cumsum(0) - 1] = mixture
    with twice_differentiable(tuned):
        product = Hessian(Objective(tuned, SFT.loss, own, Space([weight.shape for weight in own]), [pack(tuned)]))(
            vector
        )
    expected = (mixture.double() @ rows).float()
    assert expected.abs().max() > 0
    torch.testing.assert_close(product, expected, rtol=0, atol=1e-3 * float(expected.abs().max()))
