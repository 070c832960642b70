"""What an export says of how it was made: its description, its model card, and keeping the one that it follows."""

import filecmp
from pathlib import Path
from typing import Any

import yaml

from modules.backbone import ModelSource
from modules.backbone.export_settings import EXPORT_FILE, read_settings, write_settings
from recipes.runtime.provenance import Provenance, without_folder
from recipes.runtime.run_folder import RunFolder
from recipes.runtime.terminal import say


def describe_export(export: Path, source: ModelSource, provenance: Provenance, step: int) -> None:
    """Add the training's description to the export's settings, and write its model card."""
    training = provenance.describe(step)
    write_settings(export, {"training": training})
    is_adapter = (export / "adapter_config.json").is_file()
    (export / "README.md").write_text(_model_card(source, training, is_adapter), "utf-8")


def keep_earlier_export(run: RunFolder, new_export: Path) -> None:
    """Move the run's export aside, unless the one that is to take its place has the same weights."""
    export = run.path / "export"
    if not export.is_dir():
        return
    weight_files = [path.name for path in new_export.glob("*.safetensors")]
    same, _, _ = filecmp.cmpfiles(export, new_export, weight_files, shallow=False)
    if same == weight_files:
        return
    described = (export / EXPORT_FILE).is_file() and read_settings(export / EXPORT_FILE).get("training")
    kept = run.path / (f"export-step-{described['step']}" if described else "export-earlier")
    kept = run.subfolder(kept.name).path if kept.exists() else kept
    export.rename(kept)
    say(f"The earlier export is kept as {kept}.")


def _model_card(source: ModelSource, training: dict[str, Any], is_adapter: bool) -> str:
    base = without_folder(source.base)
    metadata: dict[str, Any] = {"library_name": "peft" if is_adapter else "transformers"}
    metadata["tags"] = ["glassfit", training["recipe"]]
    if source.revision:  # only a model from the hub has one
        metadata["base_model"] = base
    revision = f" at revision `{source.revision}`" if source.revision else ""
    lines = [
        f"---\n{yaml.safe_dump(metadata)}---\n",
        f"# {base}, fine-tuned with glassfit\n",
        f"{'A PEFT adapter for' if is_adapter else 'A whole model, made from'} `{base}`{revision}.\n",
        "| recipe | data | optimiser steps | seed |",
        "|---|---|---|---|",
        *map(_table_row, [*training["earlier_runs"], training]),
        f"\n`{EXPORT_FILE}` has the data flags of each run. This folder holds none of the data.\n",
    ]
    return "\n".join(lines)


def _table_row(run: dict[str, Any]) -> str:
    flags = run["data"]
    source = flags.get("source", "unknown").replace("auto", "builtin")
    data = flags.get("path") or source
    step, seed = ("unknown" if run[key] is None else run[key] for key in ("step", "seed"))
    return f"| {run['recipe']} | `{data}` | {step} | {seed} |"
