"""Models with random weights in the presets' shapes, and a tokenizer trained on the spot. Nothing is downloaded."""

from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedTokenizerFast

from datamodules.tom.builtin import generate_scenes

VOCABULARY = 600
CHATML = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIAL_IDS = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}

_SIZES = (
    "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads",
    "head_dim",
)  # fmt: skip
_TINY = (VOCABULARY, 64, 64, 4, 4, 2, 16)
_TINY_LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2}
_TIED = {"tie_word_embeddings": True}
# For each hub id: its `model_type`, its sizes in the order of `_SIZES`, and any further settings.
SHAPES: dict[str, tuple[str, tuple[int, ...], dict[str, Any]]] = {
    "meta-llama/Meta-Llama-3-8B-Instruct": ("llama", (128256, 4096, 14336, 32, 32, 8, 128), {}),
    "meta-llama/Llama-3.2-1B-Instruct": ("llama", (128256, 2048, 8192, 16, 32, 8, 64), _TIED),
    "Qwen/Qwen2.5-7B-Instruct": ("qwen2", (152064, 3584, 18944, 28, 28, 4, 128), {}),
    "Qwen/Qwen3-8B": ("qwen3", (151936, 4096, 12288, 36, 32, 8, 128), {}),
    "Qwen/Qwen3.5-0.8B": ("qwen3_5_text", (248320, 1024, 3584, 24, 8, 2, 256), {"linear_num_value_heads": 16} | _TIED),
    "Qwen/Qwen3.5-9B": ("qwen3_5_text", (248320, 4096, 12288, 32, 16, 4, 256), {"linear_num_value_heads": 32}),
    "google/gemma-2-9b-it": ("gemma2", (256000, 3584, 14336, 42, 16, 8, 256), _TIED),
}


def shape_of(name: str, tiny: bool = False) -> PreTrainedConfig:
    """Return the configuration of the hub model `name`, or of a tiny model with its architecture."""
    architecture, sizes, settings = SHAPES[name]
    if tiny and architecture == "qwen3_5_text":
        settings = settings | _TINY_LINEAR | {"linear_num_value_heads": 2}
    named_sizes = dict(zip(_SIZES, _TINY if tiny else sizes, strict=True))
    return AutoConfig.for_model(architecture, max_position_embeddings=8192, **SPECIAL_IDS, **named_sizes, **settings)


def save_random_model(
    folder: Path, config: PreTrainedConfig, chat_template: str | None = CHATML, dtype: torch.dtype = torch.float32
) -> str:
    """Save a model with seeded random weights, and a tokenizer, to `folder`. Return the folder."""
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=dtype).save_pretrained(folder)
    make_tokenizer(chat_template).save_pretrained(folder)
    return str(folder)


def save_in_real_shape(folder: Path, name: str, tiny: bool) -> str:
    """Save random bf16 weights in the shape of the hub model `name`, drawn on a GPU if there is one."""
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = save_random_model(folder, shape_of(name, tiny), dtype=torch.bfloat16)
    torch.cuda.empty_cache()
    return model


def make_tokenizer(chat_template: str | None = CHATML) -> PreTrainedTokenizerFast:
    """Train a small byte-level BPE tokenizer on CoSToM's synthetic dialogues."""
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
