"""Where a model comes from: a hub id, a local folder, or an earlier run's export."""

import json
from copy import deepcopy
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING

from datamodules import InputError
from datamodules.batching import ChatFormat
from modules.backbone.attention import use_tiled_attention
from modules.backbone.loading import load_whole, loading
from modules.backbone.masks import TREE_ARCHITECTURES

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXPORT_FILE = "glassfit.json"
EXPORT_FORMAT = 1


class ModelSource:
    """All that is known of a model before its weights are loaded, so that mistakes show before any long work.

    Args:
        name: A hub id, a local model folder, or an earlier run's export.
        trust_remote_code: Let the model's repository run code of its own.
    """

    only_matrices = False  # whether every weight is one
    reads_rewards = False  # whether a reward model's export will do

    def __init__(self, name: str = DEFAULT_MODEL, trust_remote_code: bool = False) -> None:
        folder = Path(name).expanduser()
        if (folder / "export").is_dir() and not (folder / "config.json").exists():
            raise InputError(f"{name} is a run folder. Its model is {folder / 'export'}: pass that to --model.name.")
        self.name = str(folder.resolve()) if folder.exists() else name
        self.trust_remote_code = trust_remote_code
        self.adapter = self.name if (folder / "adapter_config.json").is_file() else None
        if self.adapter and not any(folder.glob("adapter_model.*")):
            raise InputError(f"{name} lacks its weights, adapter_model.safetensors.")
        with loading(name):
            self.settings = _read_settings(folder / EXPORT_FILE)
            self.base = (
                str(PeftConfig.from_pretrained(self.name).base_model_name_or_path) if self.adapter else self.name
            )
        if self.settings.get("recipe") == "reward" and not self.reads_rewards:
            raise InputError(f"{name} is a reward model. It goes to recipes.reward, or to PPO as --model.reward.")
        with loading(self.base):
            self.config = AutoConfig.from_pretrained(self.base, trust_remote_code=trust_remote_code)
            if type(self.config) not in MODEL_FOR_CAUSAL_LM_MAPPING and not trust_remote_code:
                raise InputError(f"{name} is a {self.config.model_type} model. Name a causal language model.")
        with loading(holder := self.name if (folder / "tokenizer_config.json").is_file() else self.base):
            tokenizer = AutoTokenizer.from_pretrained(holder, trust_remote_code=trust_remote_code)
        if not tokenizer.encode("a", add_special_tokens=False):
            raise InputError(f"{name} has no tokenizer. Save one into the folder with tokenizer.save_pretrained.")
        text_config = self.config.get_text_config()
        max_length = getattr(text_config, "max_position_embeddings", None)
        takes_trees, pad_id = self.config.model_type in TREE_ARCHITECTURES, getattr(text_config, "pad_token_id", None)
        self.chat = ChatFormat(tokenizer, max_length, takes_trees, pad_id)
        self.depth: int = text_config.num_hidden_layers
        self.revision: str | None = getattr(self.config, "_commit_hash", None)

    def load_base(self, dtype: torch.dtype, *, quantised: bool = False, **options: Any) -> PreTrainedModel:
        options |= {"dtype": dtype, "trust_remote_code": self.trust_remote_code}
        if quantised:
            if not find_spec("bitsandbytes"):
                raise InputError("QLoRA needs bitsandbytes: pip install bitsandbytes, or pass --model.tuning lora.")
            options["quantization_config"] = BitsAndBytesConfig(
                load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
            )
        with loading(self.base):
            model = self.load_weights(**options)
        for module in model.modules():
            if hasattr(module, "support_avx512bf16_for_cpu"):
                # Or the first evaluation on such a CPU repacks the weights for good, for a kernel with no gradient.
                module.support_avx512bf16_for_cpu = False  # type: ignore[assignment]
        use_tiled_attention(model)
        return model

    def count_numbers(self) -> tuple[int, int]:
        """In all weights, and in the embeddings and the head. Nothing is loaded."""
        with torch.device("meta"), torch.random.fork_rng(devices=[]):
            model = AutoModelForCausalLM.from_config(deepcopy(self.config), trust_remote_code=self.trust_remote_code)
        ends = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
        return model.num_parameters(), sum(weight.numel() for weight in ends)

    def load_weights(self, **options: Any) -> PreTrainedModel:
        return load_whole(AutoModelForCausalLM, self.base, **options)


def write_settings(folder: Path, settings: dict[str, Any]) -> None:
    """Store, beside an export's weights, what a recipe needs in order to use them."""
    (folder / EXPORT_FILE).write_text(json.dumps({"format_version": EXPORT_FORMAT, **settings}, indent=2) + "\n")


def _read_settings(path: Path) -> dict[str, Any]:
    settings = json.loads(path.read_bytes()) if path.is_file() else {}
    if settings.pop("format_version", EXPORT_FORMAT) > EXPORT_FORMAT:
        raise InputError(f"{path.parent} was exported by a newer glassfit. Upgrade to open it.")
    return settings
