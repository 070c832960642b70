"""Tiny random models, so that no test downloads anything."""

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from random_models import CHATML, SPECIAL_IDS, VOCABULARY, make_tokenizer, save_random_model

_COMMON = {"vocab_size": VOCABULARY, "initializer_range": 0.15, **SPECIAL_IDS}
_SHAPE = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 4, "num_attention_heads": 4}
_GROUPED = _SHAPE | {"num_key_value_heads": 2, "head_dim": 8}
_WINDOWED = _GROUPED | {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"] * 2}
_LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
CONFIGS = {
    "llama": _GROUPED,
    "mistral": _GROUPED | {"sliding_window": 9},
    "qwen2": _WINDOWED | {"use_sliding_window": True},
    "qwen3": _GROUPED,
    "qwen3_5_text": _GROUPED | _LINEAR | {"layer_types": ["linear_attention", "full_attention"] * 2},
    "gemma2": _WINDOWED | {"query_pre_attn_scalar": 8, "final_logit_softcapping": 3.0, "attn_logit_softcapping": 2.0},
    "gemma3_text": _WINDOWED | {"query_pre_attn_scalar": 8},
    "gpt_neox": _SHAPE,
    "gpt2": {"n_embd": 32, "n_layer": 4, "n_head": 4, "n_positions": 256},
    "bloom": {"hidden_size": 32, "n_layer": 4, "n_head": 4},  # unknown to us: ALiBi, and blocks that return tuples
}
WITHOUT_TEMPLATE = {"gpt2", "gpt_neox", "bloom"}


def _settings(architecture, depth):
    own = _COMMON | CONFIGS[architecture]
    own |= dict.fromkeys(own.keys() & {"num_hidden_layers", "n_layer"}, depth)
    return own | ({"layer_types": own["layer_types"][:depth]} if "layer_types" in own else {})


def save_model(folder, architecture, depth=4):
    if architecture == "qwen3_5":  # as published: the language model beside a vision tower
        vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 32}
        config = AutoConfig.for_model(architecture, text_config=_settings("qwen3_5_text", depth), vision_config=vision)
        torch.manual_seed(0)
        AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
        make_tokenizer().save_pretrained(folder)
        return str(folder)
    config = AutoConfig.for_model(architecture, **_settings(architecture, depth))
    return save_random_model(folder, config, None if architecture in WITHOUT_TEMPLATE else CHATML)
