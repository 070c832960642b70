"""The `export` subcommand."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

import torch

from datamodules import InputError
from modules.backbone.saving import merge_export
from modules.training.tuner import Tuner
from recipes.runtime.checkpoints import open_checkpoint
from recipes.runtime.origin import Origin
from recipes.runtime.publishing import describe_export
from recipes.runtime.run_folder import NAMED_CHECKPOINTS, RunFolder


def export(
    module_type: type[Tuner],
    run_dir: str | None = None,
    ckpt_path: str = "last",
    merge: bool = False,
    dtype: Literal["float32", "bfloat16"] = "float32",
    output: str | None = None,
) -> None:
    """Turn a checkpoint of any strategy into an adapter or a whole model, in one process.

    Args:
        module_type: The recipe's module.
        run_dir: The run.
        ckpt_path: `last` or `best` in that run, or a checkpoint's path.
        merge: Add the adapter into the model's weights.
        dtype: The type of a whole model's weights.
        output: A new folder. By default the run's export/, or if that is taken, export-1/ and so on.
    """
    if merge and not module_type.mergeable:
        raise InputError(f"A {module_type.recipe} adapter cannot be merged: its decoder needs the weights without it.")
    if not (run_dir or output or ckpt_path in NAMED_CHECKPOINTS):
        raise InputError("Say where the export goes, with --output or --run_dir.")
    named = ckpt_path in NAMED_CHECKPOINTS
    checkpoint_path = RunFolder.earlier(run_dir).find_checkpoint(ckpt_path) if named else Path(ckpt_path)
    checkpoint = open_checkpoint(checkpoint_path)
    if output:
        target = RunFolder(Path(output).expanduser().resolve())
        target.require_empty("--output")
    else:
        run = RunFolder.earlier(run_dir)
        target = run.subfolder("export") if (run.path / "export").exists() else RunFolder(run.path / "export")

    module = module_type(**module_type.settings_in(checkpoint))
    whole = module.tuning == "full"
    if dtype != "float32" and not (whole or merge):
        raise InputError(
            "--dtype has no effect here: an adapter is kept in float32. For a whole model, add --merge true."
        )
    module.load_backbone(getattr(torch, dtype) if whole else torch.bfloat16)  # an adapter needs only its base's shape
    module.on_load_checkpoint(checkpoint)
    provenance = Origin.of_checkpoint(checkpoint_path, checkpoint).resolve(module.chat)
    provenance.file_record(None if output else RunFolder(target.path.parent))
    with RunFolder(target.path.parent).staged(target.path.name) as folder:
        if whole or not merge:
            module.export(folder, checkpoint["state_dict"])
        else:
            with TemporaryDirectory() as adapter:
                module.export(Path(adapter), checkpoint["state_dict"])
                del module.backbone
                source = module.open_source(adapter, module.source.trust_remote_code)
                merge_export(source, folder, getattr(torch, dtype))
        describe_export(folder, module.source, provenance, checkpoint["global_step"])
    print(f"Exported step {checkpoint['global_step']} to {target.path}")
