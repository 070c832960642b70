"""Tiny random models with the features of each family's published configuration: classes, layer types, tying, caps."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from random_models import SPECIAL_IDS, VOCABULARY, make_tokenizer

DEPTH = 6  # at least 24 linear layers. From 20 on, PEFT shortens its target names
_SHAPE = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": DEPTH, "num_attention_heads": 4}
_SHAPE |= {"vocab_size": VOCABULARY, "initializer_range": 0.1, **SPECIAL_IDS}
_GROUPED = _SHAPE | {"num_key_value_heads": 2}
_HEADS = _GROUPED | {"head_dim": 16}
_TIED = {"tie_word_embeddings": True}
_WINDOWED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"] * 3}
_GEMMA = _HEADS | _WINDOWED | {"query_pre_attn_scalar": 8}
_GEMMA4 = _HEADS | _WINDOWED | {"global_head_dim": 32, "num_kv_shared_layers": 2, "final_logit_softcapping": 3.0}
_GEMMA4 |= {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 8}
_QWEN3_5 = _HEADS | {"layer_types": ["linear_attention", "linear_attention", "full_attention"] * 2}
_QWEN3_5 |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2}
_QWEN3_5 |= {"linear_num_value_heads": 4}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
_LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_QWEN_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 32}
_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}

FAMILIES = {
    "llama": _HEADS | _TIED,
    "mistral": _HEADS | {"sliding_window": 5},
    "qwen2": _GROUPED,
    "qwen3": _HEADS | _TIED,
    "qwen3_5": {"text_config": _QWEN3_5 | _TIED, "vision_config": _QWEN_VISION, **_TIED},
    "qwen3_moe": _HEADS | _EXPERTS | {"norm_topk_prob": True},
    "qwen3_5_moe": {
        "text_config": _QWEN3_5 | _EXPERTS | {"shared_expert_intermediate_size": 24},
        "vision_config": _QWEN_VISION,
    },
    "mixtral": _HEADS | _LOCAL_EXPERTS,
    "gpt_oss": _HEADS | _LOCAL_EXPERTS | _WINDOWED,
    "gemma2": _GEMMA | {"final_logit_softcapping": 3.0, "attn_logit_softcapping": 2.0},
    "gemma3_text": _GEMMA,
    "gemma3": {"text_config": _GEMMA, "vision_config": _VISION | {"image_size": 32}, "mm_tokens_per_image": 4},
    "gemma4": {"text_config": _GEMMA4, "vision_config": _VISION | {"num_key_value_heads": 1, "head_dim": 8}},
    "phi": _SHAPE,
    "phi3": _GROUPED | _TIED,
    "olmo2": _GROUPED,
    "olmo3": _GROUPED | _WINDOWED,
    "granite": _GROUPED | _TIED | {"embedding_multiplier": 3.0, "logits_scaling": 2.0, "residual_multiplier": 0.5},
    "gpt2": {"n_embd": 32, "n_layer": DEPTH, "n_head": 4, "vocab_size": VOCABULARY, **SPECIAL_IDS},
    "gpt_neox": _SHAPE,
    "lfm2": _GROUPED | {"layer_types": ["conv", "conv", "full_attention"] * 2, "block_multiple_of": 16},
}


def published_class(family):
    return AutoModelForImageTextToText if "vision_config" in FAMILIES[family] else AutoModelForCausalLM


def save_family(folder, family):
    torch.manual_seed(0)
    published_class(family).from_config(AutoConfig.for_model(family, **FAMILIES[family])).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return str(folder)


def randomise_adapter(module):
    """Move every trained weight, as training would."""
    torch.manual_seed(1)
    with torch.no_grad():
        for weight in module.parameters():
            if weight.requires_grad:
                weight.add_(0.05 * torch.randn_like(weight))
