"""The settings that a run stores in its config.yaml."""

from typing import Any

from lightning import Trainer

from datamodules.batching import WindowDataModule
from modules.training.tuner import Tuner
from recipes.runtime.arguments import in_full

_OF_ONE_COMMAND = ("preset", "run_dir", "ckpt_path", "weights_only", "verbose", "return_predictions")


def resolve_settings(given: Any, trainer: Trainer, module: Tuner, data: WindowDataModule) -> Any:
    """Return a copy of the settings that repeats the run from any working folder, with no value left open."""
    settings = given.clone()
    for key in _OF_ONE_COMMAND:
        settings.pop(key, None)
    for key, value in module.resolved_settings().items():
        settings.model[key] = value
    for key, value in settings.items():
        settings[key] = in_full(key, value)
    settings.data.batch_size = data.batch_size
    settings.trainer.accumulate_grad_batches = trainer.accumulate_grad_batches
    return settings
