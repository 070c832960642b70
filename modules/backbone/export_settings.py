"""An export's glassfit.json, and paths written so that the export is safe to publish."""

import json
import os
from pathlib import Path
from typing import Any

from datamodules.stored_formats import FORMAT_VERSIONS, require_known_format

EXPORT_FILE = "glassfit.json"


def write_settings(folder: Path, settings: dict[str, Any]) -> None:
    """Add settings to an export's glassfit.json. A path in the user's home folder is written as `~/...`."""
    path = folder / EXPORT_FILE
    content = {"format_version": FORMAT_VERSIONS["export"]} | read_settings(path if path.is_file() else None) | settings
    path.write_text(json.dumps(without_home(content), indent=2) + "\n")


def read_settings(path: Path | None) -> dict[str, Any]:
    """Return the content of a glassfit.json of any version so far. Version 2 only adds keys."""
    settings = json.loads(path.read_bytes()) if path else {}
    if path:
        require_known_format("export", settings.pop("format_version", 1), path.parent)
    return settings


def without_home(value: Any) -> Any:
    """Return a JSON value with `~` in place of the home folder, in every path that starts with it."""
    if isinstance(value, dict):
        return {without_home(key): without_home(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_home(item) for item in value]
    if isinstance(value, str):
        for home in _home_folders():
            if value == str(home) or value.startswith(f"{home}{os.sep}"):
                return "~" + value.removeprefix(str(home))
    return value


def remove_home_from_configs(folder: Path) -> None:
    """Take the home folder out of the configuration files, in which PEFT and transformers record where a model came
    from.
    """
    for path in folder.glob("**/*config.json"):
        content = json.loads(path.read_bytes())
        cleaned = without_home(content)
        if cleaned != content:
            path.write_text(json.dumps(cleaned, indent=2) + "\n")


def relative_path(base: str, export: Path) -> str | None:
    """Return the way from an export to its local base, unless that would spell out the home folder."""
    export = export.resolve()
    enters_home = any(Path(base).is_relative_to(home) and not export.is_relative_to(home) for home in _home_folders())
    if enters_home or Path(base).anchor != export.anchor:
        return None
    return Path(os.path.relpath(base, export)).as_posix()


def _home_folders() -> list[Path]:
    """Return the home folder as named and as resolved. In a container it may be the root, which gives nothing away."""
    return [home for home in (Path.home(), Path.home().resolve()) if home != home.parent]
