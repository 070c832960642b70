"""Looking into the files that `--config` names, before the parser reads them."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import yaml

# A stored configuration lists every flag, also those that cannot apply together, as a user's own does not.
_ONLY_STORED_TOGETHER = ({"seed", "test_fraction", "builtin_sizes"}, {"test_fraction", "max_nesting", "max_row_tokens"})


def amend_configs(arguments: list[str], amend: Callable[[dict[str, Any]], dict[str, Any]]) -> list[str]:
    """Follow each configuration file with the settings that `amend` gives for it, so that later flags still win."""
    amended = []
    for argument, config in _with_configs(arguments):
        amended.append(argument)
        if config and (amendments := amend(config)):
            amended.append(f"--config={json.dumps(amendments)}")
    return amended


def has_stored_data_flags(arguments: list[str]) -> bool:
    """Return whether a `--config` names a run's own configuration, which leaves no data flag open."""
    return any(is_stored(config) for _, config in _with_configs(arguments))


def is_stored(config: dict[str, Any]) -> bool:
    """Return whether a run wrote this configuration."""
    return any(section(config, "data").keys() >= flags for flags in _ONLY_STORED_TOGETHER)


def section(config: dict[str, Any], name: str) -> dict[str, Any]:
    return config[name] if isinstance(config.get(name), dict) else {}


def _with_configs(arguments: list[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each argument, with the content of the configuration file that it names, if any."""
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        names_config = argument.startswith("--config=") or previous in ("--config", "-c")
        yield argument, _read_config(argument.removeprefix("--config=")) if names_config else {}


def _read_config(name: str) -> dict[str, Any]:
    try:
        return dict(yaml.safe_load(Path(name).expanduser().read_bytes()))
    except (OSError, yaml.YAMLError, TypeError, ValueError):  # inline JSON, or a fault that the parser will name
        return {}
