"""Where a model comes from: a hub id, a local folder, or an earlier run's export."""

import json
from copy import deepcopy
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from peft.utils import load_peft_weights
from torch import nn
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    BitsAndBytesConfig,
    PreTrainedModel,
)
from transformers.modeling_utils import set_zero3_state
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
from transformers.pytorch_utils import Conv1D
from transformers.utils.quantization_config import Mxfp4Config

from datamodules import InputError
from datamodules.batching import ChatFormat
from datamodules.errors import setting
from modules.backbone.export_settings import EXPORT_FILE, read_settings, relative_path
from modules.backbone.fingerprint import fingerprint_weights
from modules.backbone.kernels.attention import use_tiled_attention
from modules.backbone.kernels.norm import use_fused_norms
from modules.backbone.loading import load_whole, loading
from modules.backbone.masks import TREE_ARCHITECTURES
from modules.backbone.names import PEFT_PREFIX
from modules.backbone.repository import Repository
from modules.backbone.saved_adapter import saved_vocabulary_size
from modules.backbone.towers import tower_prefixes

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_SECOND_ADAPTER_FILES = ("decoder/adapter_config.json", "decoder/adapter_model.safetensors")


class ModelSource:
    """All that is known of a model before its weights are loaded, so that mistakes show before any long work.

    Args:
        name: A model's or an adapter's hub id or local folder, or an earlier run's export.
        trust_remote_code: Let the model's repository run code of its own.
        revision: A branch, tag or commit of the hub repository, or for a local adapter, of its base model.
    """

    only_matrices = False  # whether every weight is one
    reads_rewards = False  # whether a reward model's export will do

    name: str  # a hub id, or an absolute path
    base: str  # likewise, of the whole model: `name`, unless that is an adapter
    adapter: str | None  # the local folder of the adapter's files
    revision: str | None  # the commit of `base`, if it is on the hub
    pinned_revision: str | None  # the `revision` argument that opens the same files again

    def __init__(self, name: str = DEFAULT_MODEL, trust_remote_code: bool = False, revision: str | None = None) -> None:
        folder = Path(name).expanduser()
        if (folder / "export").is_dir() and not (folder / "config.json").exists():
            raise InputError(
                f"{name} is a run folder. Its model is {folder / 'export'}: pass that to {setting('model.name')}."
            )
        local_adapter = (folder / "adapter_config.json").is_file()
        named = Repository.open(name, None if local_adapter else revision)
        self.name = named.name
        self.trust_remote_code = trust_remote_code
        with loading(name):
            self.settings = read_settings(named.find(EXPORT_FILE))
            self.adapter = _fetch_adapter(named)
            self.repository = self._open_base(revision if local_adapter else None) if self.adapter else named
        self.base = self.repository.name
        self.revision = self.repository.commit
        self.pinned_revision = self.revision if local_adapter else named.commit
        task = self._adapter_config().get("task_type") if self.adapter else None
        self.is_reward_model = self.settings.get("recipe") == "reward" or task == "SEQ_CLS"
        if self.is_reward_model and not self.reads_rewards:
            raise InputError(
                f"{name} is a reward model. It goes to recipes.reward, or to PPO as {setting('model.reward')}."
            )
        with loading(self.base):
            self.config = AutoConfig.from_pretrained(
                self.base, revision=self.revision, trust_remote_code=trust_remote_code
            )
            if type(self.config) not in MODEL_FOR_CAUSAL_LM_MAPPING and not trust_remote_code:
                raise InputError(f"{name} is a {self.config.model_type} model. Name a causal language model.")
        holder = named if named.find("tokenizer_config.json") else self.repository
        # A mirror of the hub may fail, when asked for the config.json that an adapter does not have.
        known = {"config": self.config} if self.adapter and named.commit else {}
        with loading(holder.name):
            tokenizer = AutoTokenizer.from_pretrained(
                holder.name, revision=holder.commit, trust_remote_code=trust_remote_code, **known
            )
        if not tokenizer.encode("a", add_special_tokens=False):
            raise InputError(f"{name} has no tokenizer. Save one into the folder with tokenizer.save_pretrained.")
        text_config = self.config.get_text_config()
        max_length = getattr(text_config, "max_position_embeddings", None)
        takes_trees = self.config.model_type in TREE_ARCHITECTURES
        pad_id = getattr(text_config, "pad_token_id", None)
        self.chat = ChatFormat(tokenizer, max_length, takes_trees, pad_id)
        with loading(name):
            grown = saved_vocabulary_size(self.adapter) if self.adapter else None
        self.chat.embedded_tokens = grown or getattr(text_config, "vocab_size", None)
        self.depth: int = text_config.num_hidden_layers

    @cached_property
    def fingerprint(self) -> str | None:
        """A digest of the base model's stored weights, as they were when first asked for or loaded."""
        with loading(self.base):
            files = self.repository.weight_files()
            return fingerprint_weights(files) if files else None

    def require_weights(self, fingerprint: str | None, holder: str) -> None:
        """Refuse base weights other than those that `holder` was trained on. glassfit 0.1 stored no fingerprint."""
        if self.fingerprint and fingerprint and self.fingerprint != fingerprint:
            fix = f"Name their commit with {setting('model.revision')}" if self.revision else "Restore them"
            raise InputError(f"The weights of {self.base} are not those that {holder} was trained on. {fix}.")

    def describe_base(self, export: Path) -> dict[str, Any]:
        """Return what an export in this folder records of the model that it was trained from."""
        record = {"name": self.base, "revision": self.revision, "fingerprint": self.fingerprint}
        if Path(self.base).is_absolute():
            record["relative_path"] = relative_path(self.base, export)
        return record

    def load_base(self, dtype: torch.dtype, *, quantised: bool = False, **options: Any) -> PreTrainedModel:
        self.require_weights(self.settings.get("base", {}).get("fingerprint") if self.adapter else None, self.name)
        options |= {"dtype": dtype, "revision": self.revision, "trust_remote_code": self.trust_remote_code}
        if getattr(self.config, "attn_logit_softcapping", None):  # SDPA drops the cap, and transformers 5.17 allows it
            options.setdefault("attn_implementation", "eager")
        if (getattr(self.config, "quantization_config", None) or {}).get("quant_method") == "mxfp4":
            options["quantization_config"] = Mxfp4Config(dequantize=True)  # gpt-oss's packed experts have no gradient
        if quantised:
            if not find_spec("bitsandbytes"):
                raise InputError(
                    f"QLoRA needs bitsandbytes: pip install bitsandbytes, or pass {setting('model.tuning', 'lora')}."
                )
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
        use_fused_norms(model)
        return model

    @property
    def drops_towers(self) -> bool:
        """Whether the model is published with a vision tower that its causal LM class leaves out, as Qwen3.5 is."""
        kind = type(self.config)
        if kind not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING or kind not in MODEL_FOR_CAUSAL_LM_MAPPING:
            return False
        causal_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING[kind]
        return causal_class.config_class is not kind

    def empty_model(self, *, with_towers: bool = False) -> PreTrainedModel:
        """Return the model's modules, without weights."""
        kind: Any = AutoModelForImageTextToText if with_towers and self.drops_towers else AutoModelForCausalLM
        with torch.device("meta"), torch.random.fork_rng(devices=[]), set_zero3_state():
            return kind.from_config(deepcopy(self.config), trust_remote_code=self.trust_remote_code)

    def count_parameters(self) -> tuple[int, int]:
        """Count all parameters, and those that QLoRA leaves unquantised: the embeddings, the head and any experts."""
        model = self.empty_model()
        linear = {module.weight for module in model.modules() if isinstance(module, nn.Linear | Conv1D)}
        quantised = linear - {model.get_output_embeddings().weight}
        return model.num_parameters(), model.num_parameters() - sum(weight.numel() for weight in quantised)

    def load_weights(self, *, with_towers: bool = False, **options: Any) -> PreTrainedModel:
        published = self.drops_towers and (with_towers or self._adapts_towers())
        return load_whole(AutoModelForImageTextToText if published else AutoModelForCausalLM, self.base, **options)

    def _adapts_towers(self) -> bool:
        if not self.adapter:
            return False
        towers = tuple(PEFT_PREFIX + prefix for prefix in tower_prefixes(self.empty_model(with_towers=True)))
        return any(key.startswith(towers) for key in load_peft_weights(self.adapter, "cpu"))

    def _adapter_config(self) -> dict[str, Any]:
        assert self.adapter
        return json.loads(Path(self.adapter, "adapter_config.json").read_bytes())

    def _open_base(self, revision: str | None) -> Repository:
        """Return an adapter's base model.

        A local one is looked for where it was, and then where it lay beside the export.
        """
        assert self.adapter
        config = self._adapter_config()
        base = config.get("base_model_name_or_path")
        fix = "Set base_model_name_or_path in its adapter_config.json."
        if not base:
            raise InputError(f"{self.name} does not name its base model. {fix}")
        folder = Path(base).expanduser()
        if folder.exists():
            return Repository.open(base, revision)
        if not folder.is_absolute():
            return Repository.open(base, revision or config.get("revision"))
        relative = self.settings.get("base", {}).get("relative_path")
        if not (relative and Path(self.adapter, relative).is_dir()):
            raise InputError(f"The base model of {self.name} is not at {base}. {fix}")
        return Repository.open(str(Path(self.adapter, relative)), revision)


def _fetch_adapter(repository: Repository) -> str | None:
    """Return the local folder of an adapter's files, or None if the repository holds a whole model."""
    config = repository.find("adapter_config.json")
    if config is None:
        return None
    if not any(repository.find(filename) for filename in _ADAPTER_WEIGHTS):
        raise InputError(f"{repository.name} lacks its weights, adapter_model.safetensors.")
    for filename in _SECOND_ADAPTER_FILES:
        repository.find(filename)
    return str(config.parent)
