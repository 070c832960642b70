"""The values that the `--model.lora_*` flags take in a run, and those that they took in runs of glassfit 0.1."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from datamodules.errors import InputError, require_at_least

DEFAULTS = {"lora_rank": 16, "lora_alpha": 32.0, "lora_dropout": 0.0, "lora_targets": "all"}
_PEFT_NAMES = {"lora_rank": "r", "lora_alpha": "lora_alpha", "lora_dropout": "lora_dropout"}
_ALWAYS_STORED = {"name", "tuning", "lora_rank", "lora_alpha", "warmup", "schedule", "trust_remote_code"}


def resolve_lora_settings(given: Mapping[str, Any], tuning: str, adapter: str | None) -> dict[str, Any]:
    """The settings of the adapter that will train. A flag that cannot take effect is refused.

    Args:
        given: Each flag's value, or None if it was left open.
        tuning: `lora`, `qlora` or `full`.
        adapter: The folder of the saved adapter that the run starts from, if any.
    """
    given = {flag: given[flag] for flag in DEFAULTS if given.get(flag) is not None}
    require_at_least(1, "model", lora_rank=given.get("lora_rank"))
    if not 0 <= given.get("lora_dropout", 0) <= 1:
        raise InputError("--model.lora_dropout is a share, from 0 to 1.")
    if tuning == "full":
        for flag, value in given.items():
            if value != DEFAULTS[flag]:  # the defaults may come from a LoRA run's config.yaml
                raise InputError(f"Full tuning has no adapter, so --model.{flag} {value} would do nothing. Drop it.")
        return dict.fromkeys(DEFAULTS)
    if adapter is None:
        return DEFAULTS | given
    saved = _saved_settings(Path(adapter))
    if given.get("lora_targets") == "all":  # all that the adapter has
        del given["lora_targets"]
    for flag, value in given.items():
        if value != saved[flag]:
            raise InputError(
                f"{adapter} has {flag} {saved[flag]}, not {value}. Drop --model.{flag}, or for a new adapter, merge "
                "this one with `export --merge true` and name the result."
            )
    return saved


def upgrade_model_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Corrections to the model settings in a config.yaml or a checkpoint of glassfit 0.1. Any others need none.

    That release recorded the `lora_*` flags even where it ignored them, and adapted linear layers only.
    """
    if "lora_targets" in stored or not stored.keys() >= _ALWAYS_STORED:
        return {}
    folder = Path(stored["name"]).expanduser()
    corrections: dict[str, Any] = {"lora_targets": "linear"}
    if stored["tuning"] == "full":
        corrections = dict.fromkeys(DEFAULTS)
    elif (folder / "adapter_config.json").is_file():
        corrections = _saved_settings(folder)
    return {flag: value for flag, value in corrections.items() if flag in stored or flag == "lora_targets"}


def _saved_settings(folder: Path) -> dict[str, Any]:
    config = json.loads((folder / "adapter_config.json").read_bytes())
    beyond_linear = config.get("target_parameters") or config.get("trainable_token_indices")
    settings = {flag: config.get(name) for flag, name in _PEFT_NAMES.items()}
    return settings | {"lora_targets": "all" if beyond_linear else "linear"}
