"""Adapters that plain PEFT made, of every kind, and what a new adapter trains besides linear layers."""

import json
import shutil
from copy import deepcopy
from functools import cache

import pytest
import torch
from peft import AutoPeftModelForCausalLM, IA3Config, LoraConfig, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig, PreTrainedModel

from datamodules import InputError
from datamodules.batching import Packer
from modules.backbone import Backbone, LoRA, ModelSource
from modules.backbone.saving import merge_export
from modules.costom.module import CoSToM
from modules.reward.module import RewardModel
from modules.sft import SFT
from tests.families import DEPTH, published_class, randomise_adapter, save_family
from tests.modules.test_architectures import (
    CLOSE,
    TEXTS,
    assert_same_loss_and_gradients,
    load_plain,
    pack,
    plain_log_probs,
)
from tests.policies import SupervisedPolicy

END = 3  # <|im_end|>
PROJECTIONS = {"target_modules": ["q_proj", "down_proj"], "r": 2}
KINDS = {
    "whole modules": LoraConfig(**PROJECTIONS, modules_to_save=["embed_tokens", "lm_head", "input_layernorm"]),
    "tokens": LoraConfig(**PROJECTIONS, trainable_token_indices=[17, 45]),
    "embedding and head": LoraConfig(target_modules=["embed_tokens", "q_proj", "lm_head"], r=2),
    "pissa": LoraConfig(**PROJECTIONS, init_lora_weights="pissa", modules_to_save=["norm"]),
    "olora": LoraConfig(**PROJECTIONS, init_lora_weights="olora"),
    "dora": LoraConfig(**PROJECTIONS, use_dora=True),
    "ia3": IA3Config(),
}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    return cache(lambda family: save_family(tmp_path_factory.mktemp(family), family))


def train_with_peft(family, base, config, folder):
    """Returns the adapter's log-probabilities."""
    config = deepcopy(config)  # PEFT changes it
    model = get_peft_model(published_class(family).from_pretrained(base, attn_implementation="eager"), config)
    randomise_adapter(model)
    model.save_pretrained(folder, save_embedding_layers=False)
    return plain_log_probs(model.eval())


def loaded(kind, name, **settings):
    module = kind(name=str(name), **settings)
    module.configure_model()
    return module.eval()


def log_probs(module):
    batch = pack(module)
    return module.backbone.log_probs(batch.rows, batch.targets)


@pytest.mark.parametrize("kind", KINDS)
def test_the_reference_and_the_base_stay_frozen_while_any_kind_of_adapter_trains(bases, tmp_path, kind):
    base = bases("qwen2")
    expected = train_with_peft("qwen2", base, KINDS[kind], tmp_path / "adapter")
    policy = loaded(SupervisedPolicy, tmp_path / "adapter", gradient_checkpointing=True)
    assert_same_loss_and_gradients(loaded(SFT, tmp_path / "adapter"), load_plain("qwen2", base, tmp_path / "adapter"))
    torch.testing.assert_close(log_probs(policy), expected, **CLOSE)
    randomise_adapter(policy)
    with policy.as_reference()[1]:
        torch.testing.assert_close(log_probs(policy), expected, **CLOSE)
    with policy.backbone.adapter(False):
        torch.testing.assert_close(log_probs(policy), plain_log_probs(load_plain("qwen2", base)), **CLOSE)
    assert not torch.allclose(log_probs(policy), expected, atol=1e-2)
    policy.export(tmp_path / "export")
    exported = load_plain("qwen2", base, tmp_path / "export")
    torch.testing.assert_close(plain_log_probs(exported), log_probs(policy), **CLOSE)


@pytest.mark.parametrize("kind", KINDS)
def test_any_kind_of_adapter_carries_into_a_reward_model(bases, tmp_path, kind):
    train_with_peft("qwen2", bases("qwen2"), KINDS[kind], tmp_path)
    expected = load_plain("qwen2", bases("qwen2"), tmp_path).get_base_model().model(torch.tensor(TEXTS[:1]))
    rows, slots = Packer("flat").pack(TEXTS[:1])
    found = loaded(RewardModel, tmp_path).backbone.final_states(rows, torch.tensor(slots[0]))
    torch.testing.assert_close(found, expected.last_hidden_state[0], **CLOSE)


@pytest.mark.parametrize(
    ("family", "targets"),
    [("qwen3_5", r".*language_model.*\.(q_proj|in_proj_qkv)"), ("qwen3_5", "all-linear"), ("gemma3", "all-linear")],
)
def test_an_adapter_of_the_multimodal_class_trains_further_and_loses_no_key(bases, tmp_path, family, targets):
    config = LoraConfig(task_type="CAUSAL_LM", target_modules=targets, r=2)
    expected = train_with_peft(family, bases(family), config, tmp_path / "adapter")
    module = loaded(SFT, tmp_path / "adapter")
    torch.testing.assert_close(log_probs(module), expected, **CLOSE)
    module.export(tmp_path / "export")
    saved, exported = (load_file(tmp_path / name / "adapter_model.safetensors") for name in ("adapter", "export"))
    torch.testing.assert_close(exported, saved, rtol=0, atol=0)
    assert_same_loss_and_gradients(module, load_plain(family, bases(family), tmp_path / "export"))


def test_an_adapter_of_the_text_class_reaches_the_multimodal_classifier(bases, tmp_path):
    """The first release exported Qwen3.5's adapters in this form."""
    config = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", r=2)
    plain = get_peft_model(AutoModelForCausalLM.from_pretrained(bases("qwen3_5")), config)
    randomise_adapter(plain)
    plain.save_pretrained(tmp_path)
    rows, slots = Packer("flat").pack(TEXTS[:1])
    found = loaded(RewardModel, tmp_path).backbone.final_states(rows, torch.tensor(slots[0]))
    torch.testing.assert_close(found, plain.get_base_model().model(torch.tensor(TEXTS[:1]))[0][0], **CLOSE)


@pytest.mark.parametrize("kind", [SFT, RewardModel])
@pytest.mark.parametrize("fault", ["surplus", "missing matrix", "missing module"])
def test_no_load_ignores_a_key(bases, tmp_path, kind, fault):
    train_with_peft("qwen2", bases("qwen2"), KINDS["whole modules"], tmp_path)
    weights = load_file(tmp_path / "adapter_model.safetensors")
    if fault == "surplus":
        weights["base_model.model.model.layers.0.mlp.up_proj.lora_A.weight"] = torch.ones(2, 32)
    else:
        del weights[next(key for key in weights if ("lora_B" if "matrix" in fault else "layernorm") in key)]
    save_file(weights, tmp_path / "adapter_model.safetensors")
    with pytest.raises(InputError, match="are damaged, or are another model's"):
        loaded(kind, tmp_path)


def test_a_stored_block_that_the_configuration_leaves_out_is_refused(tiny, tmp_path):
    config = shutil.copytree(tiny(), tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_hidden_layers": 3}))
    with pytest.raises(InputError, match=r"has no place for model\.layers\.3\."):
        loaded(SFT, config.parent)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "a PROMPT_TUNING adapter"),
        (LoraConfig(**PROJECTIONS, bias="all"), "trains the base model's biases"),
    ],
)
def test_an_adapter_that_would_give_wrong_numbers_is_refused(bases, tmp_path, config, message):
    get_peft_model(AutoModelForCausalLM.from_pretrained(bases("qwen2")), config).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=message):
        loaded(SupervisedPolicy, tmp_path)


@pytest.mark.parametrize("family", ["llama", "qwen2"])  # tied, and not
@pytest.mark.parametrize(
    "trains", [{"modules_to_save": ["embed_tokens", "lm_head"]}, {"trainable_token_indices": [600]}]
)
def test_an_adapter_with_added_tokens_trains_further_and_merges(bases, tmp_path, family, trains):
    model, tokenizer = (kind.from_pretrained(bases(family)) for kind in (AutoModelForCausalLM, AutoTokenizer))
    tokenizer.add_tokens(["<crate>"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    plain = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **PROJECTIONS, **trains))
    randomise_adapter(plain)
    plain.save_pretrained(tmp_path / "adapter")
    tokenizer.save_pretrained(tmp_path / "adapter")
    module = loaded(SFT, tmp_path / "adapter")
    ids = torch.tensor([module.chat.tokenize(["A <crate> of rope"])[0].ids])
    assert len(tokenizer) - 1 in ids
    module.export(tmp_path / "export")
    merge_export(ModelSource(str(tmp_path / "export")), tmp_path / "merged", torch.float32)
    exported = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "export")
    for network in (module.backbone.model, exported, AutoModelForCausalLM.from_pretrained(tmp_path / "merged")):
        torch.testing.assert_close(network(ids).logits, plain(ids).logits, **CLOSE)


def test_a_token_that_the_embedding_lacks_is_refused_where_it_occurs(tiny, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(folder := shutil.copytree(tiny(), tmp_path / "model"))
    tokenizer.add_tokens(["<crate>"])
    tokenizer.save_pretrained(folder)
    chat = ModelSource(str(folder)).chat
    assert chat.tokenize(["A crate"])
    with pytest.raises(InputError, match="added token '<crate>', and the model has no embedding for it"):
        chat.tokenize(["A <crate>"])


def with_unused_end_token(base, folder):
    """As after pretraining: the end token's row is one of many that are the same."""
    model = AutoModelForCausalLM.from_pretrained(shutil.copytree(base, folder))
    rows = model.get_output_embeddings().weight.data
    rows[500:] = rows[END]
    model.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "phi"])  # tied; with a scaled embedding; with a bias
def test_an_end_token_that_pretraining_never_used_is_learned(bases, tmp_path, family):
    base = with_unused_end_token(bases(family), tmp_path / "base")
    ids, chances = torch.tensor([[0, 17, END, 45]]), {}
    for targets in ("linear", "all"):
        module = loaded(SFT, base, lora_targets=targets, lora_rank=2)
        optimizer = torch.optim.Adam([weight for weight in module.parameters() if weight.requires_grad], 0.03)
        for _ in range(25):
            log_prob = module.backbone.model(ids).logits[0, -1].log_softmax(-1)[END]
            optimizer.zero_grad()
            log_prob.neg().backward()
            optimizer.step()
        chances[targets] = log_prob.exp().item()
    assert chances["linear"] < 0.011 and chances["all"] > 0.15
    module.export(tmp_path / "export")
    plain = load_plain(family, base, tmp_path / "export")
    torch.testing.assert_close(plain(ids).logits, module.backbone.model(ids).logits, **CLOSE)
    assert_same_loss_and_gradients(module, plain)
    for kind in (RewardModel, SupervisedPolicy):
        assert any("trainable_tokens" in name for name, _ in loaded(kind, tmp_path / "export").named_parameters())
    assert not any("trainable_tokens" in name for name, _ in loaded(SFT, bases(family)).named_parameters())


@pytest.mark.parametrize("tuning", ["lora", "full"])
def test_plain_generate_stops_at_the_token_that_ends_a_turn(tiny, tmp_path, tuning):
    assert GenerationConfig.from_pretrained(tiny()).eos_token_id == 1
    loaded(SFT, tiny(), tuning=tuning).export(tmp_path)
    model = (AutoPeftModelForCausalLM if tuning == "lora" else AutoModelForCausalLM).from_pretrained(tmp_path)
    if tuning == "lora":  # as docs/models.md says: PEFT takes the settings from the base model
        model.get_base_model().generation_config = GenerationConfig.from_pretrained(tmp_path)
    output = model.generate(torch.tensor([[0, 17]]), max_new_tokens=9, sequence_bias={(END,): 100.0})
    assert output.tolist() == [[0, 17, END]]


def test_a_bridge_on_a_mixture_of_experts_keeps_both_its_adapters(bases, tmp_path):
    module = loaded(CoSToM, bases("qwen3_5_moe"), method="full_lora", read_layer=1, lora_rank=2)
    randomise_adapter(module)
    module.export(tmp_path)
    trained = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
    assert sum("experts" in name and "lora_A" in name for name in trained) == 2 * (2 + DEPTH)
    torch.testing.assert_close(dict(loaded(CoSToM, tmp_path).named_parameters()), dict(module.named_parameters()))


def test_dropout_on_experts_is_refused_with_its_fix(bases):
    with pytest.raises(InputError, match=r"`lora_targets='linear'`"):
        loaded(SFT, bases("mixtral"), lora_dropout=0.1)
    module = loaded(SFT, bases("mixtral"), lora_dropout=0.1, lora_targets="linear")
    assert not any("experts" in name for name, weight in module.named_parameters() if weight.requires_grad)


def test_an_adapter_on_offloaded_experts_is_refused_with_its_fix(bases, tmp_path):
    loaded(SFT, bases("mixtral")).export(tmp_path / "export")
    device_map = {"model.embed_tokens": "cpu", "model.layers": "disk", "model.norm": "cpu", "lm_head": "cpu"}
    options = {"device_map": device_map | {"model.rotary_emb": "cpu"}, "offload_folder": tmp_path / "offload"}
    with pytest.raises(InputError, match="cannot be offloaded"):
        Backbone.of(ModelSource(str(tmp_path / "export")), torch.float32, **options)


def test_the_memory_estimate_knows_what_qlora_leaves_unquantised(bases):
    pytest.importorskip("bitsandbytes")
    source = ModelSource(bases("qwen3_moe"))
    model = source.load_base(torch.float32, quantised=True)
    assert source.count_parameters()[1] == sum(each.numel() for each in model.parameters() if each.is_floating_point())
    backbone = Backbone(model, LoRA(DEPTH - 1, rank=2))
    backbone.model(torch.tensor(TEXTS[:1])).logits.square().sum().backward()
    assert all(weight.grad.any() for name, weight in backbone.named_parameters() if "experts.lora_B" in name)


def test_a_soft_cap_on_attention_holds_where_transformers_would_allow_sdpa(bases, monkeypatch):
    monkeypatch.setattr("transformers.models.gemma2.Gemma2PreTrainedModel._supports_sdpa", True)  # as in 5.17
    assert AutoModelForCausalLM.from_pretrained(bases("gemma2")).config._attn_implementation == "sdpa"
    expected = plain_log_probs(load_plain("gemma2", bases("gemma2")))
    torch.testing.assert_close(log_probs(loaded(SFT, bases("gemma2"))), expected, **CLOSE)


def test_hub_kernels_are_used_only_if_asked_for(tiny, monkeypatch):
    asked = []
    monkeypatch.setattr(PreTrainedModel, "set_use_kernels", lambda model, wanted, *_: asked.append(wanted))
    loaded(SFT, tiny())
    loaded(RewardModel, tiny())
    loaded(SFT, tiny(), use_kernels=True)
    assert asked == [False, False, True]


def test_an_adapter_is_not_loaded_through_the_first_gpu(bases, tmp_path, monkeypatch):
    expected = train_with_peft("qwen2", bases("qwen2"), KINDS["dora"], tmp_path)
    for module in ("peft.peft_model", "peft.utils.save_and_load"):
        monkeypatch.setattr(f"{module}.infer_device", lambda: "cuda:99")
    torch.testing.assert_close(log_probs(loaded(SFT, tmp_path)), expected, **CLOSE)
