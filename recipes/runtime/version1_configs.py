"""Configurations of format version 1, and the settings that make them mean what they meant."""

from typing import Any

from modules.backbone import ModelSource
from modules.backbone.lora_settings import upgrade_model_settings
from recipes.runtime.config_files import amend_configs, is_stored, section

FLAGS_OF_VERSION_1 = {"split_version": 1}
# CoSToM's defaults, which its studies left to their stages.
FIT_OF_VERSION_1 = {"model.anchor": 0, "model.lora_rank": 16, "model.lora_alpha": 32, "cpu_bf16": False}
SCORING_OF_VERSION_1 = {"data.mode": "likelihood"}
# The annealing study's defaults for its stages, where they have changed since.
ANNEALING_OF_VERSION_1: dict[str, dict[str, Any]] = {
    "sft": {"trainer.max_epochs": 2, "model.lr": 2e-3},
    "ppo": {"trainer.max_steps": -1, "model.lr": None, "data.ppo_epochs": 2, "model.missing_eos_penalty": 1},
}
ALGORITHM_OF_VERSION_1 = {"algorithm": "ppo"}
_CORPUS_FLAGS = {"builtin_size", "val_fraction", "test_fraction", "seed", "batch_size"}
_STEERING_FLAGS = {"seed_everything", "data", "caa_alphas", "heads", "iti_alphas", "random"}
_READ_LAYER = 4


def upgrade_configs(arguments: list[str]) -> list[str]:
    """Follow each `--config` that names a configuration of version 1 with its corrections."""
    return amend_configs(arguments, _corrections)


def _corrections(config: dict[str, Any]) -> dict[str, Any]:
    lacks_split_rule = is_stored(config) and "split_version" not in config["data"]
    model = upgrade_model_settings(section(config, "model"))
    corrections = {"model": model, "data": FLAGS_OF_VERSION_1 if lacks_split_rule else {}}
    if lacks_split_rule and "max_archive_mb" in config["data"]:  # only CoSToM's data has that flag
        corrections |= _bridge_corrections(config, model)
    return {name: flags for name, flags in corrections.items() if flags} | _study_corrections(config)


def _study_corrections(config: dict[str, Any]) -> dict[str, Any]:
    """Have `beliefs steer` and the annealing study score options in their given order, and anneal as it did."""
    if config.keys() >= _STEERING_FLAGS and "mode" not in config:
        return {"mode": "likelihood"}
    data = section(config, "data")
    if data.keys() - {"path"} != _CORPUS_FLAGS or not config.keys() >= {"seed_everything", "cpu_bf16"}:
        return {}
    scoring = {} if "arm" in config else {"test": SCORING_OF_VERSION_1 | section(config, "test")}  # `fit` has no test
    stages = {stage: _stage_corrections(config, stage) for stage in ANNEALING_OF_VERSION_1}
    return {"data": {"source": "templates"}, "room": 1.25, "ask_length": False} | stages | scoring


def _stage_corrections(config: dict[str, Any], stage: str) -> dict[str, Any]:
    """Return an annealing stage's flags, with the defaults that neither they nor the flags for all stages replace."""
    for_all_stages = {f"{group}.{name}" for group in ("model", "trainer") for name in section(config, group)}
    defaults = {flag: value for flag, value in ANNEALING_OF_VERSION_1[stage].items() if flag not in for_all_stages}
    return defaults | section(config, stage)


def _bridge_corrections(config: dict[str, Any], model_corrections: dict[str, Any]) -> dict[str, Any]:
    """Give a CoSToM command the paper's loss, and where it left the layers open, those that version 1 took."""
    model = section(config, "model")
    if "max_new_tokens" not in model:  # it is for the trainer, and states its layers
        return {"model": model_corrections | {"anchor": 0.0, "contrast": 0.0, "turns": 0.0}}
    corrections: dict[str, Any] = {}
    source = ModelSource(model["name"], model["trust_remote_code"])
    if "judge" in config or config.get("tune_steps"):  # it has stages that train
        fit = {flag: value for flag, value in FIT_OF_VERSION_1.items() if not (source.adapter and "lora" in flag)}
        corrections["fit"] = fit | section(config, "fit")
    if "tune_steps" not in config and not source.adapter:  # `trace` sweeps the layers, and an export has its own
        layers = {"read_layer": min(_READ_LAYER, source.depth - 1), "write_layer": 0}
        corrections["model"] = {name: layer for name, layer in layers.items() if model.get(name) is None}
    return corrections


def upgraded(config: dict[str, Any]) -> dict[str, Any]:
    """Return a stored configuration with its corrections."""
    return config | {
        name: section(config, name) | flags if isinstance(flags, dict) else flags
        for name, flags in _corrections(config).items()
    }
