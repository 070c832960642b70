"""Options of PEFT that glassfit's own adapters never use: precision, ties, patterns and classifiers."""

from functools import cache

import pytest
import torch
from lightning.pytorch import Trainer
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from datamodules import InputError
from datamodules.batching import Packer
from modules.backbone import ModelSource
from modules.backbone.saving import merge_export
from modules.rl.opening import open_reward
from modules.sft import SFT
from tests.families import published_class, randomise_adapter, save_family
from tests.modules.test_architectures import CLOSE, TEXTS, load_plain, pack, plain_log_probs
from tests.modules.test_saved_adapters import PROJECTIONS, loaded, log_probs, train_with_peft
from tests.policies import SupervisedPolicy


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    return cache(lambda family: save_family(tmp_path_factory.mktemp(family), family))


@pytest.mark.parametrize("autocast", [True, False])
@pytest.mark.parametrize(
    "options", [{"modules_to_save": ["norm", "embed_tokens", "lm_head", "up_proj"]}, {"bias": "all"}]
)
def test_small_steps_move_all_that_an_adapter_trains_in_a_bf16_model(bases, tmp_path, options, autocast):
    train_with_peft("qwen2", bases("qwen2"), LoraConfig(**PROJECTIONS, **options), tmp_path / "adapter")
    module = (SFT if "bias" in options else SupervisedPolicy)(name=str(tmp_path / "adapter"))
    module.load_backbone(torch.bfloat16)
    module.export(tmp_path / "export")
    saved, exported = (load_file(tmp_path / name / "adapter_model.safetensors") for name in ("adapter", "export"))
    torch.testing.assert_close(exported, saved, rtol=0, atol=0)
    weights = [weight for weight in module.backbone.parameters() if weight.requires_grad]
    before = [weight.detach().clone() for weight in weights]
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        found = log_probs(module)
        if isinstance(module, SupervisedPolicy):
            with module.as_reference()[1]:
                torch.testing.assert_close(log_probs(module), found, rtol=0, atol=0.05)
    found.sum().backward()
    torch.optim.Adam(weights, 1e-5).step()
    for weight, start in zip(weights, before, strict=True):
        assert (weight - start).abs().max().item() == pytest.approx(1e-5, rel=0.05)


@pytest.mark.parametrize(
    ("family", "options", "stays_tied"),
    [
        ("llama", {"target_modules": ["embed_tokens"]}, False),
        ("llama", {"target_modules": ["lm_head"]}, False),
        ("gemma3", {"target_modules": ["embed_tokens", "lm_head"]}, False),
        ("llama", {"target_modules": ["q_proj"], "trainable_token_indices": [17]}, True),
    ],
)
def test_an_adapter_on_a_tied_embedding_merges_to_the_same_model(bases, tmp_path, family, options, stays_tied):
    expected = train_with_peft(family, bases(family), LoraConfig(r=2, **options), tmp_path / "adapter")
    merge_export(ModelSource(str(tmp_path / "adapter")), tmp_path / "merged", torch.float32)
    merged = published_class(family).from_pretrained(tmp_path / "merged", attn_implementation="eager")
    torch.testing.assert_close(plain_log_probs(merged), expected, **CLOSE)
    assert (merged.get_input_embeddings().weight is merged.get_output_embeddings().weight) == stays_tied


@pytest.mark.parametrize(
    ("family", "targets", "pattern"),
    [
        ("qwen3_5", PROJECTIONS, "language_model.layers.2.mlp.down_proj"),
        ("qwen3_5", PROJECTIONS, r"^model\.language_model\.layers\.[12]\.mlp\.down_proj"),
        (
            "qwen3_5_moe",
            {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj"]},
            "experts.down_proj",
        ),
    ],
)
def test_rank_and_alpha_patterns_survive_a_change_of_class(bases, tmp_path, family, targets, pattern):
    config = LoraConfig(**targets, rank_pattern={pattern: 3}, alpha_pattern={pattern: 64})
    expected = train_with_peft(family, bases(family), config, tmp_path / "adapter")
    module = loaded(SFT, tmp_path / "adapter")
    torch.testing.assert_close(log_probs(module), expected, **CLOSE)
    module.export(tmp_path / "export")
    exported = load_plain(family, bases(family), tmp_path / "export")
    torch.testing.assert_close(plain_log_probs(exported), expected, **CLOSE)


def test_ppo_takes_an_adapter_whose_copy_of_the_embedding_is_tied(bases, tmp_path):
    config = LoraConfig(**PROJECTIONS, modules_to_save=["embed_tokens"], ensure_weight_tying=True)
    expected = train_with_peft("llama", bases("llama"), config, tmp_path)
    policy = loaded(SupervisedPolicy, tmp_path)
    found, values = policy(pack(policy))
    torch.testing.assert_close(found, expected, **CLOSE)
    assert values.shape == found.shape
    randomise_adapter(policy)
    with policy.as_reference()[1]:
        torch.testing.assert_close(log_probs(policy), expected, **CLOSE)


@pytest.mark.parametrize(
    ("options", "tuning", "message"),
    [
        ({"init_lora_weights": "pissa_niter_4"}, "lora", "path_initial_model_for_weight_conversion"),
        ({"init_lora_weights": "pissa"}, "qlora", r"`tuning='lora'`"),
        ({"trainable_token_indices": [17, 600]}, "lora", "added token 600.*save_embedding_layers=True"),
    ],
)
def test_an_adapter_that_cannot_be_rebuilt_is_refused_with_its_fix(bases, tmp_path, options, tuning, message):
    if tuning == "qlora":
        pytest.importorskip("bitsandbytes")
    model = AutoModelForCausalLM.from_pretrained(bases("llama"))
    model.resize_token_embeddings(601, mean_resizing=False)
    get_peft_model(model, LoraConfig(**PROJECTIONS, **options)).save_pretrained(tmp_path, save_embedding_layers=False)
    with pytest.raises(InputError, match=message):
        loaded(SFT, tmp_path, tuning=tuning)


def test_muon_refuses_an_adapter_that_trains_vectors(bases, tmp_path):
    train_with_peft("llama", bases("llama"), LoraConfig(**PROJECTIONS, use_dora=True), tmp_path)
    trainer = Trainer(max_steps=1, accelerator="cpu", barebones=True)
    with pytest.raises(InputError, match=r"`optimizer='adamw'`"):
        trainer.fit(SFT(name=str(tmp_path), optimizer="muon"), [0])


def save_classifier_adapter(base, folder, labels):
    classifier = AutoModelForSequenceClassification.from_pretrained(base, num_labels=labels)
    model = get_peft_model(classifier, LoraConfig(task_type="SEQ_CLS", **PROJECTIONS))
    randomise_adapter(model)
    model.save_pretrained(folder)
    return model.eval()


def test_a_classifiers_adapter_is_a_reward_and_no_language_model(bases, tmp_path):
    plain = save_classifier_adapter(bases("llama"), tmp_path / "one", 1)
    reward = open_reward(str(tmp_path / "one"), None, None, False)
    reward.load(torch.device("cpu"), torch.float32)
    rows, slots = Packer("flat").pack(TEXTS[:1])
    backbone = reward.model.backbone
    found = backbone.model.score(backbone.final_states(rows, torch.tensor(slots[0][-1:])))
    torch.testing.assert_close(found, plain(torch.tensor(TEXTS[:1])).logits, **CLOSE)
    with pytest.raises(InputError, match="is a reward model"):
        SFT(name=str(tmp_path / "one"))
    save_classifier_adapter(bases("llama"), tmp_path / "two", 2)
    with pytest.raises(InputError, match=r"has 2 labels.*merge_and_unload"):
        open_reward(str(tmp_path / "two"), None, None, False)
