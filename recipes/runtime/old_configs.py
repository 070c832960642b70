"""Reading a config.yaml of glassfit 0.1 as the run that it describes."""

import json
from pathlib import Path

import yaml

from modules.backbone.lora_settings import upgrade_model_settings


def upgrade_configs(arguments: list[str]) -> list[str]:
    """Follow each such `--config` with its corrections, so that later flags still win."""
    upgraded = []
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        upgraded.append(argument)
        if argument.startswith("--config=") or previous in ("--config", "-c"):
            corrections = upgrade_model_settings(_model_settings(argument.removeprefix("--config=")))
            if corrections:
                upgraded.append(f"--config={json.dumps({'model': corrections})}")
    return upgraded


def _model_settings(config: str) -> dict:
    try:
        return dict(yaml.safe_load(Path(config).expanduser().read_bytes())["model"])
    except (OSError, yaml.YAMLError, KeyError, TypeError, ValueError):  # inline JSON, or a fault that the parser names
        return {}
