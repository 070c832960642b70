"""Tiny random models, and a tokenizer trained on the spot, so that no test downloads anything."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from datamodules.tom.builtin import generate_scenes

VOCABULARY = 600
CHATML = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

_COMMON = {"vocab_size": VOCABULARY, "initializer_range": 0.15, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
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


def make_tokenizer(chat_template=CHATML):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    scenes = generate_scenes("train", 50, seed=0)
    texts = [scene.dialogue + question.text for scene in scenes for question in scene.questions]
    special = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([*texts, *["user", "assistant"] * 50], trainer)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>", chat_template=chat_template
    )


def save_model(folder, architecture):
    torch.manual_seed(0)
    config = AutoConfig.for_model(architecture, **_COMMON, **CONFIGS[architecture])
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    make_tokenizer(None if architecture in WITHOUT_TEMPLATE else CHATML).save_pretrained(folder)
    return str(folder)
