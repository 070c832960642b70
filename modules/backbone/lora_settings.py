"""The values that the `lora_*` settings take in a run, and those that they took in runs of glassfit 0.1."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from datamodules.errors import InputError, require_at_least, setting

DEFAULTS = {"lora_rank": 16, "lora_alpha": 32.0, "lora_dropout": 0.0, "lora_targets": "all"}
_PEFT_NAMES = {"lora_rank": "r", "lora_alpha": "lora_alpha", "lora_dropout": "lora_dropout"}
_ALWAYS_STORED = {"name", "tuning", "lora_rank", "lora_alpha", "warmup", "schedule", "trust_remote_code"}


def merge_advice() -> str:
    """Return the words that follow "Merge it" in a message about an adapter where a whole model is needed."""
    return f"by a recipe's `export` with {setting('merge', True)}, and name the result"


def resolve_lora_settings(
    given: Mapping[str, Any], tuning: str, adapter: str | None, defaults: dict[str, Any]
) -> dict[str, Any]:
    """Return the settings of the adapter that will train, and refuse any given one that cannot take effect.

    Args:
        given: Each setting's value, or None if it was left open.
        tuning: `lora`, `qlora` or `full`.
        adapter: The folder of the saved adapter that the run starts from, if any.
        defaults: The settings in which this kind of module's new adapter differs from `DEFAULTS`.
    """
    given = {name: given[name] for name in DEFAULTS if given.get(name) is not None}
    require_at_least(1, "model", lora_rank=given.get("lora_rank"))
    if not 0 <= given.get("lora_dropout", 0) <= 1:
        raise InputError(f"{setting('model.lora_dropout')} is a fraction, from 0 to 1.")
    if tuning == "full":
        for name, value in given.items():
            if value != DEFAULTS[name]:  # the defaults may come from a LoRA run's config.yaml
                unused = setting(f"model.{name}", value)
                raise InputError(f"Full tuning has no adapter, so {unused} would do nothing. Drop it.")
        return dict.fromkeys(DEFAULTS)
    if adapter is None:
        return DEFAULTS | defaults | given
    saved = _saved_settings(Path(adapter))
    if given.get("lora_targets") == "all":  # all that the adapter has
        del given["lora_targets"]
    for name, value in given.items():
        if value != saved[name]:
            raise InputError(
                f"{adapter} has {name} {saved[name]}, not {value}. Drop {setting(f'model.{name}')}, or for a new "
                f"adapter, merge this one {merge_advice()}."
            )
    return saved


def upgrade_model_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return corrections to the model settings in a config.yaml or a checkpoint of glassfit 0.1. Others need none.

    That release recorded the `lora_*` settings even where it ignored them, and adapted linear layers only.
    """
    if "lora_targets" in stored or not stored.keys() >= _ALWAYS_STORED:
        return {}
    folder = Path(stored["name"]).expanduser()
    corrections: dict[str, Any] = {"lora_targets": "linear"}
    if stored["tuning"] == "full":
        corrections = dict.fromkeys(DEFAULTS)
    elif (folder / "adapter_config.json").is_file():
        corrections = _saved_settings(folder)
    return {name: value for name, value in corrections.items() if name in stored or name == "lora_targets"}


def _saved_settings(folder: Path) -> dict[str, Any]:
    """Return the `lora_*` settings that describe the saved adapter in `folder`."""
    config = json.loads((folder / "adapter_config.json").read_bytes())
    beyond_linear = config.get("target_parameters") or config.get("trainable_token_indices")
    settings = {name: config.get(peft_name) for name, peft_name in _PEFT_NAMES.items()}
    return settings | {"lora_targets": "all" if beyond_linear else "linear"}
